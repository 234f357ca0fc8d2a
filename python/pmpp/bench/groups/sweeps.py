"""vadd and grayscale on random layouts. The worst case is what counts."""

import operator
import random
from functools import partial

import torch

import pmpp
from pmpp.bench.groups.grayscale import expression
from pmpp.bench.groups.seed import SEED
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.layouts import draw_layout, draw_shape, log_uniform, make_all
from pmpp.bench.targets import Group, Speed

COUNT = 500
#: Bounds on the larger of an op's input and its result. Rounding a size up may double it.
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 48 << 20
_FLOATS = [*[torch.float16, torch.bfloat16, torch.float32] * 2, torch.float64]
_INTEGERS = [torch.uint8, torch.int16, torch.int32, torch.int64]


def _vadd(rng: random.Random, number: int) -> KernelCase:
    dtype = rng.choice(_FLOATS + _INTEGERS)
    other = rng.choice(_FLOATS + _INTEGERS) if rng.random() < 0.15 else dtype
    elements = log_uniform(rng, _LEAST_BYTES, _MOST_BYTES) // dtype.itemsize
    shape = draw_shape(rng, rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 5]), elements)
    shapes = [list(shape), list(shape)]
    if rng.random() < 0.4:
        for dim in range(len(shape)):
            if rng.random() < 0.4:
                rng.choice([*shapes, shapes[1]])[dim] = 1
    a, b = (draw_layout(rng, *each) for each in zip(shapes, (dtype, other), strict=True))
    name = f"vadd layout {number}: {a} + {b}"
    return KernelCase(name, partial(make_all, [a, b]), pmpp.vadd, operator.add, exact=True).brief()


def _grayscale(rng: random.Random, number: int) -> KernelCase:
    dtype, channels = rng.choice([torch.uint8] * 5 + _FLOATS), rng.choice([3, 3, 4])
    pixels = log_uniform(rng, _LEAST_BYTES, _MOST_BYTES) // dtype.itemsize // channels + 1
    shape = draw_shape(rng, rng.choice([2, 2, 3, 3, 4]), pixels)
    dim = rng.choice([len(shape), len(shape) - 2, rng.randrange(len(shape))])
    image = draw_layout(rng, [*shape[:dim], channels, *shape[dim:]], dtype)
    name = f"grayscale layout {number}: {image}, channel_dim={dim}"
    ours = partial(pmpp.grayscale, channel_dim=dim)
    return KernelCase(name, partial(make_all, [image]), ours, expression(dim)).brief()


def groups(seed: int = SEED) -> list[Group]:
    rng = random.Random(seed)
    return [
        Group(
            f"{op}-sweep",
            f"{COUNT} random layouts of 1 MB and more, against {peer}",
            [draw(rng, number) for number in range(COUNT)],
            [Speed("minimum", 0.8, "eager")],
        )
        for op, draw, peer in [
            ("vadd", _vadd, "torch.add"),
            ("grayscale", _grayscale, "the weighted sum in eager torch"),
        ]
    ]


GROUPS = groups()
