"""Sums at indices with integer atomics, whose order changes no bit.

Each element of the result has a 64-bit word. A first pass over the terms leaves their largest
exponent in its top bits. A second adds the terms below that, as integers in units of 2^-28 of that
power of two. A word with the exponent of infinity counts the terms that are not finite instead.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.triton_ops.matmul.operands import INT32_LIMIT
from pmpp.triton_ops.matmul.tiles import decode, encode, to_fp32

BLOCK = tl.constexpr(512)
SUM_BITS = tl.constexpr(55)
#: A sum starts here, so that a negative one borrows nothing from the exponent.
ZERO = tl.constexpr(1 << 54)
#: What a term of -inf adds. One of +inf adds 1, and NaN adds both.
MINUS_INFINITY = tl.constexpr(1 << 26)


@triton.jit
def scatter_kernel(words, index, source, counts, axes, ADDS: tl.constexpr, INT64: tl.constexpr):
    """`axes` has a size and the strides of `source`, `index` and `words` for each axis."""
    terms, bound = decode(counts[0], INT64), decode(counts[1], INT64)
    rest = tl.program_id(0).to(terms.dtype) * BLOCK + tl.arange(0, BLOCK)
    has_term = rest < terms
    for i in tl.static_range(0, len(axes), 4):
        size = decode(axes[i], INT64)
        at, rest = rest % size if i + 4 < len(axes) else rest, rest // size
        source += at * decode(axes[i + 1], INT64)
        index += at * decode(axes[i + 2], INT64)
        words += at * decode(axes[i + 3], INT64)
    place = tl.load(index, has_term, 0)
    is_inside = (place >= 0) & (place < bound)
    tl.device_assert(is_inside, "scatter_add: an index is out of bounds")
    words += place.to(terms.dtype) * decode(counts[2], INT64)

    bits = to_fp32(tl.load(source, has_term, 0.0)).to(tl.int32, bitcast=True)
    field, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    is_added = has_term & is_inside & (field | fraction != 0)
    exponent = tl.maximum(field, 1)
    if ADDS:
        largest = (tl.load(words, is_added, 0) >> SUM_BITS).to(tl.int32)
        mantissa = tl.where(field > 0, fraction | 1 << 23, fraction)
        size_in_units = (mantissa << 6 >> tl.minimum(largest - exponent, 31)) + 1 >> 1
        term = tl.where(bits < 0, -size_in_units, size_in_units)
        kind = tl.where(fraction != 0, MINUS_INFINITY + 1, tl.where(bits < 0, MINUS_INFINITY, 1))
        term = tl.where(field == 255, kind, tl.where(largest == 255, 0, term))
        tl.atomic_add(words, term.to(tl.int64), is_added, sem="relaxed")
    else:
        tl.atomic_max(words, exponent.to(tl.int64) << SUM_BITS | ZERO, is_added, sem="relaxed")


@triton.jit
def scatter_result_kernel(words, out, x, elements):
    """Adds each word's sum to `x`. Without an `out`, it clears the words."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if out is None:
        tl.store(words + at, 0, at < elements)
    else:
        word, start = tl.load(words + at, at < elements, 0), tl.load(x + at, at < elements, 0.0)
        exponent, units = word >> SUM_BITS, (word & 2 * ZERO - 1) - ZERO
        unit = (exponent - 127 - 28 + 1023 << 52).to(tl.float64, bitcast=True)
        above = tl.where(units % MINUS_INFINITY > 0, float("inf"), 0.0)
        below = tl.where(units >= MINUS_INFINITY, float("inf"), 0.0)
        total = tl.where(exponent == 255, above - below, units.to(tl.float64) * unit)
        result = (to_fp32(start).to(tl.float64) + total).to(tl.float32).to(start.dtype)
        tl.store(out + at, tl.where(word == 0, start, result), at < elements)


def prepare(problem: Any, card: Card) -> Callable[..., None]:
    elements, bound, step, axes = problem
    terms = math.prod(axis.size for axis in axes)
    extents = (sum(axis.size * axis.strides[i] for axis in axes) for i in (0, 1))
    options = {
        "counts": encode(terms, bound, step),
        "axes": encode(*(each for size, strides in axes for each in (size, *strides))),
        "INT64": max(terms, elements, *extents) >= INT32_LIMIT,
        # Triton keeps an assertion only when debugging.
        "debug": True,
        "sanitize_overflow": False,
        "enable_fp_fusion": False,
    }
    over_terms = scatter_kernel[(ceil_div(terms, BLOCK.value),)]
    over_result = scatter_result_kernel[(ceil_div(elements, BLOCK.value),)]

    def launch(out: torch.Tensor, x: torch.Tensor, *scattered: torch.Tensor, dim: int) -> None:
        words = out.new_empty(elements, dtype=torch.int64)
        over_result(words, None, None, elements, enable_fp_fusion=False)
        for adds in (False, True) if terms else ():
            over_terms(words, *scattered, ADDS=adds, **options)
        over_result(words, out, x, elements, enable_fp_fusion=False)

    return launch
