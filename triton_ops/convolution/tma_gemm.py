"""The implicit GEMM for a stride of 1, whose loads are TMA's. It has the bits of `gemm.py`.

A tile's pixels are a box of the batch and the image's axes. A tap's operand is that box, shifted,
and TMA fills in the zeros of the padding. No thread computes an address in the main loop.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.convolution.gemm import store_tile
from pmpp.triton_ops.convolution.taps import decoded
from pmpp.triton_ops.matmul.tiles import INTERPRETED, device_function, pdl_wait, to_fp32


@device_function
def _tile(
    tile, out, x, weight, bias, counts, extent, AXES, TERMS: tl.constexpr,
    OUT_VECTOR: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    BLOCK_N: tl.constexpr = weight.block_shape[1]
    BLOCK_K: tl.constexpr = weight.block_shape[2]
    _, pitch, outputs, bias_stride = counts
    first_column, rest = (
        tile % tl.cdiv(outputs, BLOCK_N) * BLOCK_N,
        tile // tl.cdiv(outputs, BLOCK_N),
    )
    corner = ()
    for axis in tl.static_range(len(AXES), -1, -1):
        boxes = tl.cdiv(extent[axis], x.block_shape[axis])
        corner = (rest % boxes * x.block_shape[axis],) + corner  # type: ignore[assignment] # noqa: RUF005
        rest //= boxes

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    tap, channel = 0, 0
    for _step in range(TERMS * tl.cdiv(pitch, BLOCK_K)):
        at, term = (channel,), tap
        for axis in tl.static_range(len(AXES) - 1, -1, -1):
            shift = term % AXES[axis].taps * AXES[axis].dilation - AXES[axis].padding
            at, term = (corner[axis + 1] + shift,) + at, term // AXES[axis].taps  # type: ignore[assignment] # noqa: RUF005
        pixels = x.load((corner[0],) + at).reshape(BLOCK_M, BLOCK_K)  # type: ignore[misc] # noqa: RUF005
        filters = weight.load([tap, first_column, channel]).reshape(BLOCK_N, BLOCK_K)
        if INTERPRETED:
            pixels, filters = to_fp32(pixels), to_fp32(filters)
        acc = tl.dot(filters, pixels.T, acc, input_precision="tf32")
        is_last = channel + BLOCK_K >= pitch
        tap, channel = tl.where(is_last, tap + 1, tap), tl.where(is_last, 0, channel + BLOCK_K)

    column = first_column + tl.arange(0, BLOCK_N)
    row, place, plane = tl.arange(0, BLOCK_M), 0, 1
    has_row = row >= 0
    for axis in tl.static_range(len(AXES), 0, -1):
        size = extent[axis]
        if axis == len(AXES) and not CHANNELS_LAST:
            size = size // OUT_VECTOR * OUT_VECTOR
        index = corner[axis] + row % x.block_shape[axis]
        place, plane = place + index * plane, plane * size
        row, has_row = row // x.block_shape[axis], has_row & (index < size)
    image = corner[0] + row  # type: ignore[misc]
    store_tile(
        acc.T, out, bias, bias_stride, image, place, plane, has_row & (image < extent[0]),
        column, column < outputs, outputs, OUT_VECTOR, CHANNELS_LAST,
    )  # fmt: skip


@triton.jit
def tma_gemm_kernel(
    out, x, weight, bias, counts, extent, AXES: tl.constexpr, TERMS: tl.constexpr,
    OUT_VECTOR: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_M: tl.constexpr,
    PERSISTENT: tl.constexpr, INT64: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`x` is (images, *axes, channels) and `weight` is (taps, filters, channels).

    `extent` is the result's images and axes.
    """
    tl.static_assert(not INT64)
    tiles, pitch, outputs, bias_stride = decoded(counts, False)
    if CHANNELS_LAST:
        outputs = outputs // OUT_VECTOR * OUT_VECTOR
    counts, extent = (tiles, pitch, outputs, bias_stride), decoded(extent, False)
    pdl_wait(PDL)
    if PERSISTENT:  # The next tile's loads then start before this tile's stores.
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _tile(
                tile, out, x, weight, bias, counts, extent, AXES, TERMS, OUT_VECTOR, CHANNELS_LAST,
                BLOCK_M,
            )  # fmt: skip
    else:
        _tile(
            tl.program_id(0), out, x, weight, bias, counts, extent, AXES, TERMS, OUT_VECTOR,
            CHANNELS_LAST, BLOCK_M,
        )  # fmt: skip
