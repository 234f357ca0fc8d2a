"""vadd against `torch.add`."""

from collections.abc import Callable
from dataclasses import replace

import torch

import pmpp
from pmpp.bench.host_case import Call, HostCase, squares
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.machine import Machine, short_name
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
    case = _case(f"{side}x{side}", _dense(side, side), _dense(side, side))
    return replace(case, compiled=side <= 2048)


def _planes(count: int, side: int, dtype: torch.dtype) -> KernelCase:
    planes = _dense(count, side, side, dtype=dtype)
    name = f"{short_name(dtype)} {count}x{side}x{side}, b transposed"
    return _case(name, planes, lambda machine: planes(machine).mT)


def _shuffled_pixels(machine: Machine) -> torch.Tensor:
    """The view that `pixel_shuffle` copies."""
    return machine.random(16, 16, 2, 2, 128, 128, dtype=torch.float16).permute(0, 1, 4, 2, 5, 3)


def _small_planes() -> list[KernelCase]:
    tiny = _dense(2**20, 3, 3, dtype=torch.float32)
    cases = [
        KernelCase(
            "vadd fp32 1048576x3x3, x + x.mT",
            lambda machine: [tiny(machine)],
            lambda x, **options: pmpp.vadd(x, x.mT, **options),
            lambda x: x + x.mT,
            exact=True,
        ),
        _planes(2**22, 2, torch.float32),
        _planes(2**18, 8, torch.float16),
        _planes(2**16, 16, torch.float16),
        _case("fp32 1048576x3x3 + 1048576x1x3", tiny, _dense(2**20, 1, 3, dtype=torch.float32)),
        _case("fp16, b a pixel shuffle", _dense(16, 16, 128, 2, 128, 2), _shuffled_pixels),
    ]
    return [replace(case, compiled=False) for case in cases]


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
        "Dense fp16, against torch.add",
        [_square(side) for side in (1024, 2048, 4096, 8192, 16384)],
        [Speed("minimum", 0.98, "eager", backend) for backend in BOTH],
    ),
    Group(
        "vadd-graph",
        "A chain of 20 adds in a CUDA graph, which overlap each other, against torch.add",
        [replace(_square(128), timer="chain")],
        [Speed("minimum", 1.2, "best")],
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
        [Speed("minimum", 0.98, "best"), Speed("geometric mean", 1.7, "eager")],
    ),
    Group(
        "vadd-planes",
        "Many tiny matrices, transposed or broadcast, against torch.add",
        _small_planes(),
        [Speed("minimum", 0.9, "eager", backend) for backend in BOTH],
    ),
]

GROUPS = [
    *_KERNELS,
    memory_group("vadd", _KERNELS, "out"),
    Group(
        "vadd-host",
        "Host cost against torch.add",
        [
            HostCase("torch.ops.pmpp.vadd(a, b, out=c)", _host_with_out),
            HostCase("pmpp.vadd(a, b)", _host_function),
        ],
        [Speed("minimum", 0.85, "eager")],
    ),
]
