"""vadd against `torch.add`."""

from collections.abc import Callable
from dataclasses import replace

import torch

import pmpp
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.machine import Machine
from pmpp.bench.targets import BOTH, Group, Memory, Speed

SIDE = 8192
Operand = Callable[[Machine], torch.Tensor]


def _add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b


def _case(name: str, a: Operand, b: Operand) -> KernelCase:
    return KernelCase(f"vadd {name}", lambda m: (a(m), b(m)), pmpp.vadd, _add, exact=True)


def _dense(*shape: int, dtype: torch.dtype = torch.float16) -> Operand:
    return lambda machine: machine.random(*shape, dtype=dtype)


def _square(side: int) -> KernelCase:
    case = _case(f"{side}x{side}", _dense(side, side), _dense(side, side))
    return replace(case, compiled=side <= 2048)


_FULL = _dense(SIDE, SIDE)
_NCHW = _dense(64, 256, 64, 64)


def _left_half(machine: Machine) -> torch.Tensor:
    return _FULL(machine).chunk(2, dim=1)[0]


def _shifted(elements: int) -> Operand:
    def make(machine: Machine) -> torch.Tensor:
        values = _FULL(machine)
        return values.new_empty(elements + values.numel())[elements:].view_as(values).copy_(values)

    return make


_MEMORY = Memory("out")

GROUPS = [
    Group(
        "vadd-dense",
        "Dense fp16, against torch.add",
        [_square(side) for side in (1024, 2048, 4096, 8192, 16384)],
        [*(Speed("minimum", 0.98, "eager", backend) for backend in BOTH), _MEMORY],
    ),
    Group(
        "vadd-layouts",
        "8192x8192 fp16 in other layouts, against torch.add",
        [
            _case("b transposed", _FULL, lambda m: _FULL(m).T),
            _case("b a row", _FULL, _dense(SIDE)),
            _case("b a column", _FULL, _dense(SIDE, 1)),
            _case("half rows", _left_half, _left_half),
            _case("fp16 + fp32", _FULL, _dense(SIDE, SIDE, dtype=torch.float32)),
            _case("misaligned alike", _shifted(1), _shifted(1)),
            _case("misaligned differently", _shifted(1), _shifted(3)),
            _case(
                "NCHW + channels_last",
                _NCHW,
                lambda m: _NCHW(m).contiguous(memory_format=torch.channels_last),
            ),
        ],
        [Speed("minimum", 0.98, "best"), Speed("geometric mean", 1.7, "eager"), _MEMORY],
    ),
]
