"""Check the ops, then time them beside eager and compiled torch."""

import argparse
import importlib.util
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from pmpp.bench import precompile
from pmpp.bench.groups import GROUPS
from pmpp.bench.machine import OURS, Machine
from pmpp.bench.report import Report
from pmpp.bench.run import note
from pmpp.bench.run import run as run_groups
from pmpp.bench.targets import Group
from pmpp.cli.errors import CommandError
from pmpp.native import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 1 if a case fails. A missed target does not change it."
    ops = list(dict.fromkeys(group.op for group in GROUPS))
    parser.add_argument("op", nargs="?", choices=ops, help="only this op's groups")
    parser.add_argument(
        "--group", nargs="+", action="extend", metavar="NAME", help="only these groups; see --list"
    )
    parser.add_argument("--list", action="store_true", help="list the groups and their targets")
    parser.add_argument(
        "--backend", nargs="+", action="extend", choices=OURS, help="only these back ends of pmpp"
    )
    parser.add_argument("--no-compiled", action="store_true", help="leave out compiled torch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save results after every case")


def run(arguments: argparse.Namespace) -> int:
    groups = _select(arguments.op, arguments.group)
    if arguments.list:
        _list(groups)
        return 0
    if arguments.json:
        _check_writable(arguments.json)
    _require_gpu()

    backends = tuple(name for name in OURS if name in (arguments.backend or OURS))
    machine = Machine(backends, compiled=not arguments.no_compiled)
    report = Report(groups, machine.card())

    note("Compiling kernels...")
    names = dict.fromkeys(case.name for group in groups for case in group.cases)
    with precompile.in_background(names, machine):
        machine = replace(machine, backends=_usable(backends, required=bool(arguments.backend)))
        precompile.start_inductor(machine)
    run_groups(report, machine, arguments.json)
    return 1 if report.failed_cases() else 0


def _select(op: str | None, names: list[str] | None) -> list[Group]:
    known = {group.name: group for group in GROUPS if op in (None, group.op)}
    for name in names or ():
        if name not in known:
            raise CommandError(f"no group is named {name!r}; choose from {', '.join(known)}")
    return [known[name] for name in dict.fromkeys(names or known)]


def _list(groups: list[Group]) -> None:
    for group in groups:
        print(f"{group.name}: {group.title}")
        for target in group.targets:
            print(f"  {target}")


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise CommandError(f"it needs an NVIDIA GPU, and torch {torch.__version__} sees none")


def _check_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise CommandError(f"cannot write {path}: it is not a regular file")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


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
