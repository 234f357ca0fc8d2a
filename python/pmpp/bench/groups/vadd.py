"""vadd against `torch.add`."""

from functools import partial

import torch

import pmpp
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.layouts import Layout, make_all
from pmpp.bench.targets import BOTH, Group, Memory, Speed

SIDE = 8192
HALF = torch.float16


def _case(name: str, a: Layout, b: Layout, compiled: bool = True) -> KernelCase:
    operands = partial(make_all, [a, b])
    return KernelCase(
        f"vadd {name}", operands, pmpp.vadd, lambda a, b: a + b, exact=True, compiled=compiled
    )


def _square(side: int) -> KernelCase:
    square = Layout(HALF, (side, side))
    return _case(f"{side}x{side}", square, square, compiled=side <= 2048)


_FULL = Layout(HALF, (SIDE, SIDE))
_LEFT_HALF = Layout(HALF, (SIDE, SIDE // 2), crops={1: SIDE // 2})
_NCHW = Layout(HALF, (64, 256, 64, 64))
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
            _case("b transposed", _FULL, _FULL._replace(order=(1, 0))),
            _case("b a row", _FULL, Layout(HALF, (SIDE,))),
            _case("b a column", _FULL, Layout(HALF, (SIDE, 1))),
            _case("half rows", _LEFT_HALF, _LEFT_HALF),
            _case("fp16 + fp32", _FULL, _FULL._replace(dtype=torch.float32)),
            _case("misaligned alike", _FULL._replace(offset=1), _FULL._replace(offset=1)),
            _case("misaligned differently", _FULL._replace(offset=1), _FULL._replace(offset=3)),
            _case("NCHW + channels_last", _NCHW, _NCHW._replace(order=(0, 2, 3, 1))),
        ],
        [Speed("minimum", 0.98, "best"), Speed("geometric mean", 1.7, "eager"), _MEMORY],
    ),
]
