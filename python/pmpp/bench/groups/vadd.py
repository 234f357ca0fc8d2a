"""vadd against `torch.add`."""

from collections.abc import Callable
from dataclasses import replace

import torch

import pmpp
from pmpp.bench.host_case import Call, HostCase, squares
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.machine import Machine
from pmpp.bench.targets import BOTH, Group, Speed, memory_group

SIDE = 8192
Operand = Callable[[Machine], torch.Tensor]


def _add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b


def _case(name: str, a: Operand, b: Operand) -> KernelCase:
    return KernelCase(f"vadd {name}", lambda m: (a(m), b(m)), pmpp.vadd, _add, exact=True)


def _dense(*shape: int, dtype: torch.dtype = torch.float16) -> Operand:
    return lambda machine: machine.random(*shape, dtype=dtype)


def _square(side: int) -> KernelCase:
    return _case(f"{side}x{side}", _dense(side, side), _dense(side, side))


_FULL = _dense(SIDE, SIDE)
_NCHW = _dense(64, 256, 64, 64)


def _left_half(machine: Machine) -> torch.Tensor:
    return _FULL(machine).chunk(2, dim=1)[0]


def _shifted(elements: int) -> Operand:
    def make(machine: Machine) -> torch.Tensor:
        values = _FULL(machine)
        return values.new_empty(elements + values.numel())[elements:].view_as(values).copy_(values)

    return make


def _host_with_out(machine: Machine) -> tuple[Call, Call, torch.Tensor]:
    a, b, c = squares(machine, 3)
    return lambda: torch.ops.pmpp.vadd(a, b, out=c), lambda: torch.add(a, b, out=c), a + b


def _host_function(machine: Machine) -> tuple[Call, Call, torch.Tensor]:
    a, b = squares(machine, 2)
    return lambda: pmpp.vadd(a, b), lambda: torch.add(a, b), a + b


_KERNELS = [
    Group(
        "vadd-dense",
        "Dense fp16",
        [_square(side) for side in (1024, 2048, 4096, 8192, 16384)],
        [Speed("minimum", 0.98, "eager", backend) for backend in BOTH],
    ),
    Group(
        "vadd-small",
        "Dense fp16, small",
        [_square(1024), _square(2048)],
        [Speed("minimum", 1.03, "best")],
    ),
    Group(
        "vadd-graph",
        "A CUDA graph of 20 calls, operands in L2",
        [replace(_square(128), launch_bound=True)],
        [Speed("minimum", 1.2, "best")],
    ),
    Group(
        "vadd-layouts",
        "8192x8192 fp16 in other layouts",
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
        [Speed("minimum", 0.98, "best"), Speed("geometric mean", 1.7, "eager")],
    ),
]

GROUPS = [
    *_KERNELS,
    memory_group("vadd", _KERNELS, "out"),
    Group(
        "vadd-host-out",
        "Host cost against torch.add",
        [HostCase("torch.ops.pmpp.vadd(a, b, out=c)", _host_with_out)],
        [Speed("minimum", 0.85, "eager")],
    ),
    Group(
        "vadd-host",
        "Host cost against torch.add",
        [HostCase("pmpp.vadd(a, b)", _host_function)],
        [Speed("minimum", 0.75, "eager")],
    ),
]
