"""The ops on CPU tensors, with one thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.groups.grayscale import torchvision_peer
from pmpp.bench.kernel_case import Function
from pmpp.bench.machine import Machine, short_name
from pmpp.bench.targets import Group, Speed


@dataclass(frozen=True)
class CpuCase(Case):
    name: str
    operands: Callable[[Machine], Sequence[torch.Tensor]]
    ours: Function
    #: Eager torch. With None the peer is torchvision's grayscale.
    expression: Function | None
    packages: tuple[str, ...] = ()

    def measure(self, machine: Machine, result: Measurement) -> None:
        ((name, peer),) = (
            {"eager": self.expression} if self.expression else torchvision_peer()
        ).items()
        operands, threads = self.operands(machine), torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            check = partial(compare, expected=peer(*operands))
            calls = result.correct({"auto": partial(self.ours, *operands)}, check)
            calls[name] = partial(peer, *operands)
            result.timer, result.seconds = "cpu", machine.timers.cpu(calls)
        finally:
            torch.set_num_threads(threads)


def _random(machine: Machine, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return machine.values([machine.size(size) for size in shape], dtype, "cpu")


def _grayscale(height: int, width: int, planar: bool, standard: str | None) -> CpuCase:
    def operands(machine: Machine) -> list[torch.Tensor]:
        if planar:
            return [_random(machine, torch.uint8, 3, height, width).movedim(0, -1)]
        return [_random(machine, torch.uint8, height, width, 3)]

    name = f"CPU grayscale {height}x{width}{' planar' * planar}, {standard or 'default'}"
    return CpuCase(
        name, operands, partial(pmpp.grayscale, standard=standard), None, ("torchvision",)
    )


def _vadd(side: int, dtype: torch.dtype) -> CpuCase:
    return CpuCase(
        f"CPU vadd {short_name(dtype)} {side}x{side}",
        lambda machine: [_random(machine, dtype, side, side) for _ in "ab"],
        pmpp.vadd,
        torch.add,
    )


def _matmul(m: int, n: int, k: int, dtype: torch.dtype) -> CpuCase:
    return CpuCase(
        f"CPU matmul {short_name(dtype)} {m}x{n}x{k} b.T",
        lambda machine: [_random(machine, dtype, m, k), _random(machine, dtype, n, k).T],
        pmpp.matmul,
        torch.matmul,
    )


_DTYPES = (torch.float32, torch.bfloat16)

GROUPS = [
    Group(
        "cpu-grayscale",
        "uint8 on one CPU thread, against torchvision",
        [
            _grayscale(*size, planar, standard)
            for size in [(224, 224), (1080, 1920)]
            for planar in (False, True)
            for standard in (None, "pillow", "opencv", "torchvision")
        ],
        [Speed("minimum", 0.8, "torchvision")],
    ),
    Group(
        "cpu-formulas",
        "vadd and matmul on one CPU thread, against torch.add and torch.matmul",
        [
            *(_vadd(side, dtype) for dtype in _DTYPES for side in (512, 2048)),
            *(_matmul(m, 1024, 1024, dtype) for dtype in _DTYPES for m in (1, 16, 256)),
        ],
        [Speed("minimum", 0.9, "eager")],
    ),
]
