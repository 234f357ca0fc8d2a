"""The command line. Each sub-command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from pmpp.cli import bench
from pmpp.cli.errors import CommandError

COMMANDS = {"bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if the work failed, and 2 if it could not start."""
    parser = argparse.ArgumentParser(prog="python -m pmpp")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        text = module.__doc__
        module.add_arguments(commands.add_parser(name, help=text, description=text))
    arguments = parser.parse_args(argv)
    try:
        return COMMANDS[arguments.command].run(arguments)
    except CommandError as error:
        print(f"pmpp {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
