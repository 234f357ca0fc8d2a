"""Operands for vadd's tests: named layouts, and seeded random calls."""

import math
import random
from typing import NamedTuple

import torch
from support import Guarded

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
#: torch casts from and to these, but has no add for them.
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
ADDABLE = [*FLOATS, *INTEGERS, torch.bool]


def values(count, dtype, device="cpu"):
    """Integers from the whole range; floats with zeros, infinities, NaN and subnormals mixed in."""
    if dtype == torch.bool:
        return torch.rand(count).lt(0.5).to(device)
    if not dtype.is_floating_point:
        return (
            torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype).to(device)
        )
    info = torch.finfo(dtype)
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, info.max, info.tiny / 4, -info.tiny]
    special = torch.tensor(special, dtype=torch.float64)[torch.randint(len(special), (count,))]
    ordinary = torch.randn(count, dtype=torch.float64)
    return torch.where(torch.rand(count) < 0.15, special, ordinary).to(dtype).to(device)


#: Each makes (a, b) from `t(*shape)`, a source of contiguous tensors, at a side `n`.
LAYOUTS = {
    "dense": lambda t, n: (t(n, n), t(n, n)),
    "transposed": lambda t, n: (t(n, n), t(n, n).T),
    "row": lambda t, n: (t(n, n), t(n)),
    "column": lambda t, n: (t(n, n), t(n, 1)),
    "half rows": lambda t, n: (t(n, n)[:, : n // 2], t(n, n)[:, : n // 2]),
    "mixed": lambda t, n: (t(n, n), t(n, n).float()),
    "misaligned alike": lambda t, n: (t(n * n + 1)[1:], t(n * n + 1)[1:]),
    "misaligned differently": lambda t, n: (t(n * n + 1)[1:], t(n * n + 3)[3:]),
    "channels last": lambda t, n: (t(2, n, 8, n // 8), t(2, 8, n // 8, n).permute(0, 3, 1, 2)),
    "odd rows, aligned starts": lambda t, n: (t(n, n)[:, :-3], t(n, n)[:, :-3]),
    "odd and transposed": lambda t, n: (t(n - 1, n + 1), t(n + 1, n - 1).T),
    "every other": lambda t, n: (t(n, n)[:, ::2], t(n // 2)),
}


class RandomCall(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    alpha: float
    out: Guarded


def _layout(rng, shape, order, aligned):
    """Strides with gaps, and an offset, for dimensions laid out fastest first in `order`."""
    strides, step = [0] * len(shape), rng.choice([1] * 9 + [2])
    for dim in order:
        strides[dim] = step
        step *= shape[dim] + rng.choice([0, 0, 16] if aligned else [0, 0, 1, 5, -shape[dim] % 16])
    return strides, rng.choice([0, 16]) if aligned else rng.randrange(17)


def random_call(seed, device, dtypes=ADDABLE, exact_alpha=False):
    """With `exact_alpha`, the product is exact, so it does not matter whether the sum is fused."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    aligned = rng.random() < 0.4
    sizes = [16, 32, 48, 80, 144] if aligned else [1, 2, 3, 7, 16, 33, 64, 67, 130]
    shape = rng.choices(sizes, k=rng.choice([0, 1, 2, 2, 2]))
    if len(shape) == 1:
        shape[0] *= rng.choice([1, 41])
    shape += rng.choices([1, 2, 3], k=rng.choice([0, 0, 1, 3]))
    usual = list(range(len(shape)))

    def order():
        return rng.choice(
            [usual, usual, usual[:2][::-1] + usual[2:], rng.sample(usual, len(usual))]
        )

    def operand(dtype):
        own = [1 if rng.random() < 0.15 else size for size in shape]
        strides, offset = _layout(rng, own, order(), aligned)
        extent = offset + 1 + sum((n - 1) * step for n, step in zip(own, strides, strict=True))
        tensor = values(extent, dtype, device).as_strided(own, strides, offset)
        if dtype in [*FLOATS, *INTEGERS] and rng.random() < 0.1:
            tensor = torch._neg_view(tensor)
        return tensor

    first = rng.choice(dtypes)
    operands = [operand(first).expand(shape), operand(rng.choice([first, rng.choice(dtypes)]))]
    if rng.random() < 0.15:
        operands[1] = values(1, rng.choice(dtypes), rng.choice([device, "cpu"]))[0]
    a, b = rng.sample(operands, 2)

    dtype = torch.result_type(a, b)
    if dtype.is_floating_point:
        alpha = rng.choice([1, -1.0] if exact_alpha else [1, 1, -3, 0.1, -1 / 3])
    else:
        alpha = rng.choice([True, False, 1] if dtype == torch.bool else [1, -1, 0, 77])
    if rng.random() < 0.2:
        dtype = rng.choice([each for each in dtypes if torch.can_cast(dtype, each)])
    strides, offset = _layout(rng, shape, order(), aligned)
    return RandomCall(a, b, alpha, Guarded(shape, dtype, device, strides=strides, offset=offset))
