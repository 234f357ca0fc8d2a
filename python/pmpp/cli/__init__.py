"""The command line. Each sub-command is a module with `add_arguments` and `run`."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import torch

from pmpp.bench.machine import versions
from pmpp.cli import bench, build, grayscale, health, info, submission, tune
from pmpp.cli.errors import CommandError

COMMANDS = {
    "info": info,
    "build": build,
    "tune": tune,
    "bench": bench,
    "grayscale": grayscale,
    "submission": submission,
}

#: What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def make_parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a flag is added.
    parser = argparse.ArgumentParser(
        prog="pmpp",
        description="Fast add, grayscale and matmul ops for PyTorch.",
        epilog="The exit code is 0 on success, 1 if the work failed and 2 if it could not start.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pmpp {versions()['pmpp']}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        text = module.__doc__
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if the work failed, and 2 if it could not start."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may be in any encoding.
    name = "pmpp"
    try:
        try:
            arguments = make_parser().parse_args(argv)
            name = f"pmpp {arguments.command}"
            return _run(name, arguments)
        finally:
            print(end="", flush=True)  # Here, unlike at exit, a failure can be handled.
    except CommandError as error:
        return _stop(error.exit_code, f"{name}: {error}")
    except KeyboardInterrupt:
        return _stop(INTERRUPTED)
    except BrokenPipeError:
        return _stop(PIPE_CLOSED)
    except OSError as error:
        return _stop(1, f"{name}: {error}")
    except MemoryError:
        return _stop(1, f"{name}: out of memory")
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        return _stop(1, f"{name}: " + str(error).partition("\n")[0])


def _run(name: str, arguments: argparse.Namespace) -> int:
    def show(message: Warning | str, *where: object, **more: object) -> None:
        print(f"{name}: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        # `info` is how one finds out what is wrong, so nothing stops it.
        if arguments.command != "info" and (mistakes := health.mistakes_in_environment()):
            raise CommandError("; ".join(mistakes))
        return COMMANDS[arguments.command].run(arguments)


def _stop(code: int, message: str | None = None) -> int:
    if message:
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, complain, and change the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return code
