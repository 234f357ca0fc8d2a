"""The kernel of `_batch_norm`. It sees `x` as a matrix whose rows or columns are the channels."""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.triton_ops.convolution.taps import decoded
from pmpp.triton_ops.matmul.tiles import INTERPRETED, encode, pdl_wait, to_fp32

_TILE, _MOST_COLUMNS = 2048, 256


@triton.jit
def batch_norm_kernel(
    out, x, mean, variance, weight, bias, eps, sizes, strides, BY_ROW: tl.constexpr,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows, columns, channels = decoded(sizes, True)
    columns, strides = columns // VECTOR * VECTOR, decoded(strides, True)
    tiles = tl.cdiv(columns, COLUMNS).to(tl.int32)
    first_row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS
    row = first_row + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * columns + column, (row < rows) & (column < columns)
    if BY_ROW:  # In 32 bits, the division of each lane is far shorter.
        first = (first_row % channels).to(tl.int32)
        channel = (first + tl.arange(0, ROWS)[:, None]) % channels.to(tl.int32)
    else:
        channel = tl.minimum(column, channels - 1)

    pdl_wait(PDL)
    value = to_fp32(tl.load(x + at, inside))
    scale = tl.rsqrt(to_fp32(tl.load(variance + channel * strides[1])) + eps)
    if weight is not None:
        scale *= to_fp32(tl.load(weight + channel * strides[2]))
    value = (value - to_fp32(tl.load(mean + channel * strides[0]))) * scale
    if bias is not None:
        value += to_fp32(tl.load(bias + channel * strides[3]))
    tl.store(out + at, value, inside)


def prepare(problem: tuple[int, ...], card: Card) -> Callable[..., None]:
    count, channels, plane, *strides = problem
    columns = plane if plane > 1 else channels
    width = min(triton.next_power_of_2(columns), _MOST_COLUMNS if plane > 1 else 64)
    launch = batch_norm_kernel[
        (ceil_div(count // columns, _TILE // width) * ceil_div(columns, width),)
    ]
    pdl = card.arch >= 90 and not INTERPRETED.value
    arguments = encode(count // columns, columns, channels), encode(*strides), plane > 1
    constants = math.gcd(columns, 8), _TILE // width, width, pdl
    return lambda *tensors, eps: launch(
        *tensors, eps, *arguments, *constants, launch_pdl=pdl, enable_fp_fusion=False
    )
