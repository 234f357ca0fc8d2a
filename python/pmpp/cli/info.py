"""Show versions, cards and which back ends work. Builds nothing."""

import argparse
from collections.abc import Mapping

import torch

from pmpp import files
from pmpp.bench.machine import versions
from pmpp.catalog import OPS
from pmpp.cli import health
from pmpp.core import backends
from pmpp.core.card import card_of
from pmpp.native import build
from pmpp.native.builder import Unavailable, toolkit
from pmpp.tuning import policy

_LABEL_WIDTH = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 0 whatever it finds."


def run(arguments: argparse.Namespace) -> int:
    found = versions()
    _show("pmpp", f"{found['pmpp']}, in {build.PREBUILT.parent.parent}")
    _show("Python", f"{found['python']}")
    _show(
        "torch", f"{found['torch']}, for " + (f"CUDA {found['cuda']}" if found["cuda"] else "CPU")
    )
    _show("Triton", found["triton"] or "not installed")
    _show("nvcc", _nvcc())
    _show("GPU", *(_cards() or ["none"]))
    print()
    states = {"cuda": health.cuda(), "triton": health.triton()}
    for name, state in states.items():
        verdict = "does not work" if state.faults else "works"
        _show(f'backend="{name}"', verdict, *(f"- {line}" for line in state.faults + state.remarks))
    _show('backend="torch"', "works")
    _show('backend="auto"', _auto(states))
    print()
    _show("Cache", _cache())
    _show("Triton configs", policy.summary())
    for mistake in health.mistakes_in_environment():
        _show("Environment", mistake)
    return 0


def _show(label: str, *lines: str) -> None:
    print(label.ljust(_LABEL_WIDTH) + f"\n{' ' * _LABEL_WIDTH}".join(lines), flush=True)


def _nvcc() -> str:
    try:
        return str(toolkit.find().nvcc)
    except Unavailable as error:
        return f"none: {error}"


def _cards() -> list[str]:
    count = 0 if health.why_no_gpu() else torch.cuda.device_count()
    return [
        f"{index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        for index, card in enumerate(map(torch.cuda.get_device_properties, range(count)))
    ]


def _auto(states: Mapping[str, health.Health]) -> str:
    try:
        default = backends.default_from_environment()
    except ValueError:
        return "does not work, because of PMPP_BACKEND"
    if health.why_no_gpu():
        return "torch, on the CPU" + (", and with a warning on a GPU" if torch.version.hip else "")
    working = [name for name, state in states.items() if not state.faults]
    if default != "auto":
        gpu = f"{default} on a GPU, as PMPP_BACKEND says"
        gpu += "" if default in (*working, "torch") else ", which does not work"
    elif backends.why_no_kernels(torch.device("cuda", 0)):
        gpu = "torch on a GPU, with a warning"
    elif not working:
        gpu = 'does not work on a GPU, so pass backend="torch"'
    else:
        card = card_of(torch.device("cuda", 0))
        choices = {
            name: next((each for each in backends.ranking(op, card) if each in working), "none")
            for name, op in OPS.items()
            if op.cuda and op.triton
        }
        names = set(choices.values())
        each = ", ".join(f"{name} for {op}" for op, name in choices.items())
        gpu = f"{each if len(names) > 1 else names.pop()} on a GPU"
    return f"{gpu}; torch on the CPU"


def _cache() -> str:
    folder = build.cache_folder()
    reason = files.why_unwritable(folder)
    return f"{folder}, which cannot be written ({reason})" if reason else str(folder)
