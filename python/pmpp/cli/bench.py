"""Check the ops, then time them beside eager and compiled torch."""

import argparse
import importlib
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pmpp.bench import saved
from pmpp.bench.groups import GROUPS, matmul
from pmpp.bench.machine import OURS, Machine
from pmpp.bench.report import Report, Section
from pmpp.bench.run import note
from pmpp.bench.run import run as run_groups
from pmpp.bench.targets import Group
from pmpp.cli import health, output
from pmpp.cli.errors import CommandError, CommandFailed
from pmpp.native import build

_Group = TypeVar("_Group", Group, Section)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 1 if a case fails. A missed target does not change it."
    ops = list(dict.fromkeys(group.op for group in GROUPS))
    parser.add_argument("op", nargs="?", choices=ops, help="only this op's groups")
    parser.add_argument(
        "--group", nargs="+", action="extend", metavar="NAME", help="only these groups; see --list"
    )
    parser.add_argument(
        "--shape",
        nargs=3,
        type=_size,
        action="append",
        metavar=("M", "N", "K"),
        help="with matmul: time an fp16 (M, K) @ (K, N) in place of the groups; may be repeated",
    )
    parser.add_argument("--list", action="store_true", help="list the groups and their targets")
    parser.add_argument(
        "--backend", nargs="+", action="extend", choices=OURS, help="only these back ends of pmpp"
    )
    parser.add_argument("--no-compiled", action="store_true", help="leave out compiled torch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save results after every group")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the ratios, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--load", type=Path, metavar="FILE", help="show a run that --json saved; needs no GPU"
    )


def run(arguments: argparse.Namespace) -> int:
    _check_combination(arguments)
    if arguments.list:
        for group in _groups(arguments):
            print(f"{group.name}: {group.title}", *group.targets, sep="\n  ")
        return 0
    if arguments.json:
        output.check_writable(arguments.json)
    if arguments.plot:
        _check_plot(arguments.plot, arguments.json or arguments.load)
    report = _load(arguments) if arguments.load else _measure(arguments)
    if arguments.plot:
        _plot(report, arguments.plot)
    return 1 if report.failed_cases() else 0


def _size(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2**31 - 1")
    return int(text)


def _check_combination(arguments: argparse.Namespace) -> None:
    if arguments.shape and arguments.op != "matmul":
        raise CommandError("--shape is for matmul, as in `pmpp bench matmul --shape M N K`")
    clashes = {
        "load": ("shape", "list", "backend", "no_compiled", "json"),
        "list": ("json", "plot"),
    }
    for flag, others in clashes.items():
        for other in others:
            if getattr(arguments, flag) and getattr(arguments, other):
                raise CommandError(f"--{flag} cannot be used with --{other.replace('_', '-')}")


def _groups(arguments: argparse.Namespace) -> list[Group]:
    if not arguments.shape:
        return _select(GROUPS, arguments)
    named = _select(GROUPS, arguments) if arguments.group else []
    return [*named, matmul.of_shapes(dict.fromkeys(map(tuple, arguments.shape)))]


def _of_op(groups: Sequence[_Group], op: str | None) -> dict[str, _Group]:
    return {group.name: group for group in groups if not op or group.name.startswith(f"{op}-")}


def _select(groups: Sequence[_Group], arguments: argparse.Namespace) -> list[_Group]:
    known = _of_op(groups, arguments.op)
    for name in arguments.group or ():
        if name not in known:
            raise CommandError(f"no group is named {name!r}; choose from {', '.join(known)}")
    return [known[name] for name in dict.fromkeys(arguments.group or known)]


def _measure(arguments: argparse.Namespace) -> Report:
    groups = _groups(arguments)
    backends = tuple(name for name in OURS if name in (arguments.backend or OURS))
    if all(group.op == "cpu" for group in groups):
        backends = tuple(name for name in backends if name == "auto")
    elif reason := health.why_no_gpu():
        raise CommandError(f"it needs an NVIDIA GPU, but {reason}")
    machine = Machine(backends, compiled=not arguments.no_compiled)
    for shape in arguments.shape or ():
        if (needed := matmul.bytes_to_measure(*shape)) > (free := machine.free_bytes()):
            raise CommandError(
                f"--shape {' '.join(map(str, shape))} needs {needed / 2**30:,.1f} GiB to be "
                f"checked and timed, and the card has {free / 2**30:.1f} GiB free"
            )

    def save(report: Report) -> None:
        if arguments.json:
            output.write(arguments.json, saved.encode(report))

    machine = replace(machine, backends=_usable(backends, required=bool(arguments.backend)))
    return run_groups(groups, machine, save)


def _load(arguments: argparse.Namespace) -> Report:
    try:
        report = saved.decode(arguments.load.read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise CommandError(f"cannot read {arguments.load}: {reason}") from error
    if not _of_op(report.groups, arguments.op):
        raise CommandError(f"{arguments.load} has no {arguments.op or 'benchmark'} groups")
    report.groups = _select(report.groups, arguments)
    report.cases = {n: r for group in report.groups for n, r in report.results(group).items()}
    print(report.heading(), *map(report.section, report.groups), report.summary(), sep="\n")
    return report


def _check_plot(path: Path, json_path: Path | None) -> None:
    output.check_suffix(path, (".png", ".svg", ".pdf"))
    output.check_writable(path)
    if json_path and os.path.realpath(path) == os.path.realpath(json_path):
        raise CommandError(f"--plot would overwrite the results in {json_path}")
    # A chart goes to a file, so no display is chosen, and a wrong choice would stop the import.
    os.environ.pop("MPLBACKEND", None)
    try:
        importlib.import_module("pmpp.bench.chart")
    except ImportError as error:
        message = f"--plot needs matplotlib ({error}); run `pip install matplotlib`"
        raise CommandError(message) from error


def _plot(report: Report, path: Path) -> None:
    from pmpp.bench import chart

    if not chart.rows(report):
        raise CommandFailed("nothing to draw: no case was timed beside eager or compiled torch")
    output.write(path, chart.render(report, path.suffix[1:].lower()))


def _usable(backends: tuple[str, ...], required: bool) -> tuple[str, ...]:
    """Leaves out a back end that this machine cannot run, unless it was asked for by name."""
    reasons = {}
    if "triton" in backends and not importlib.util.find_spec("triton"):
        reasons["triton"] = "Triton is not installed"
    if "cuda" in backends:
        try:
            build.load()
        except build.Unavailable as error:
            reasons["cuda"] = str(error)
    for name, reason in reasons.items():
        if required:
            raise CommandError(f"the {name} back end is unavailable: {reason}")
        note(f"Leaving out the {name} back end: {reason}")
    return tuple(name for name in backends if name not in reasons)
