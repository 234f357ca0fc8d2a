"""A convolution as an implicit GEMM: pixels are rows, and K runs over the taps and their channels.

Each tap takes `pitch` places of K, of which the last few may be zeros. That number follows only the
layer, and K is never split, so every output meets the same instructions in the same order.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.convolution.taps import along_lanes, decoded, first_term, is_within
from pmpp.triton_ops.matmul.tiles import INTERPRETED, device_function, pdl_wait, to_fp32


@device_function
def _locate(row, phase, out_sizes, AXES):
    """Each row's image and place in the result, and along each axis its first pixel and tap."""
    pixels, taps, place, step, exists = (), (), tl.zeros_like(row), 1, row >= 0
    for axis in tl.static_range(len(AXES) - 1, -1, -1):
        count = tl.cdiv(out_sizes[axis], AXES[axis].phases)
        pixel, tap = first_term(row % count, phase % AXES[axis].phases, AXES[axis])
        index = row % count * AXES[axis].phases + phase % AXES[axis].phases
        pixels, taps = (pixel,) + pixels, (tap,) + taps  # type: ignore[assignment] # noqa: RUF005
        place, exists = place + index * step, exists & (index < out_sizes[axis])
        row, phase, step = row // count, phase // AXES[axis].phases, step * out_sizes[axis]
    return row, place, exists, pixels, taps


@device_function
def _terms(term, has_term, has_row, pixels, first_taps, sizes, x_strides, AXES):
    """For some terms: their distance from each row's first, their taps, and what may be loaded."""
    offset, tap, step = tl.zeros_like(term), tl.zeros_like(term), 1
    is_inside = has_row[:, None]
    for axis in tl.static_range(len(AXES) - 1, -1, -1):
        index = term % AXES[axis].terms if axis else term
        shift, own_tap = index * AXES[axis].input_step, index * AXES[axis].tap_step
        offset += shift * x_strides[2 + axis]
        tap += (first_taps[axis] + own_tap) * step
        if AXES[axis].phases > 1:
            has_term &= first_taps[axis] + own_tap < AXES[axis].taps
        if AXES[axis].padding > 0 or AXES[axis].input_step < 0:
            is_inside &= is_within(pixels[axis][:, None] + shift[None, :], sizes[axis])
        term, step = term // AXES[axis].terms, step * AXES[axis].taps
    return offset, tap, has_term, is_inside & has_term[None, :]


@device_function
def store_tile(
    acc, out, bias, bias_stride, image, place, plane, has_row, column, has_column, channels,
    OUT_VECTOR: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    """Adds the bias to a tile of pixels by channels, and stores it."""
    acc += 0.0  # A longer block of K ends in more zeros, which turn a sum of -0 into +0 too.
    if bias is not None:
        acc += to_fp32(tl.load(bias + column * bias_stride, has_column, 0.0))[None, :]
    result, is_stored = acc.to(out.dtype.element_ty), has_row[:, None] & has_column[None, :]
    if CHANNELS_LAST:
        at = (image * plane + place)[:, None] * channels + column[None, :]
        tl.store(out + at, result, is_stored)
    else:
        pixel = along_lanes(image * channels * plane, place, OUT_VECTOR)
        tl.store(out + (column[:, None] * plane + pixel[None, :]), result.T, is_stored.T)


@triton.jit
def implicit_gemm_kernel(
    out, x, weight, bias, counts, sizes, out_sizes, x_strides, weight_strides,
    AXES: tl.constexpr, TERMS: tl.constexpr, PHASES: tl.constexpr, VECTOR: tl.constexpr,
    RUN: tl.constexpr, OUT_VECTOR: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr, INT64: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile of one group and phase for each program.

    The channels of `x` and `weight` are adjacent, in aligned vectors. Their strides are those of
    the images and groups, and then of `x`'s axes or of `weight`'s taps. With a `RUN` above 1, the
    filter is 1x1, `x`'s pixels are adjacent instead, and its third stride is the channels'.
    With `SWAP`, the filters are the left operand of the tensor cores.
    """
    rows, plane, groups, inputs, pitch, outputs, bias_stride = decoded(counts, INT64)
    sizes, out_sizes = decoded(sizes, INT64), decoded(out_sizes, INT64)
    x_strides = decoded(x_strides, INT64, RUN if RUN > 1 else VECTOR)
    weight_strides, pitch = decoded(weight_strides, INT64, VECTOR), pitch // VECTOR * VECTOR
    if CHANNELS_LAST:
        outputs = outputs // OUT_VECTOR * OUT_VECTOR
    ALIGNED: tl.constexpr = RUN if CHANNELS_LAST else OUT_VECTOR
    rows, plane = rows // ALIGNED * ALIGNED, plane // ALIGNED * ALIGNED

    tiles_n = tl.cdiv(outputs, BLOCK_N)
    tile = tl.program_id(0) // tiles_n
    column = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    group, phase = tile % groups, tile // groups % PHASES
    row = tile // groups // PHASES * BLOCK_M + tl.arange(0, BLOCK_M)
    has_row, has_column = row < rows, column < outputs
    image, place, exists, pixels, first_taps = _locate(row, phase, out_sizes, AXES)
    if PHASES == 1:  # The same values, in a form whose runs the compiler sees.
        image, place, exists = row // plane, row % plane, has_row
    start = image * x_strides[0] + group * x_strides[1]
    if RUN > 1:
        start += place
    else:
        for axis in tl.static_range(len(AXES)):
            start += pixels[axis] * x_strides[2 + axis]
    filters = weight + (column * weight_strides[0] + group * weight_strides[1])

    acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    pdl_wait(PDL)
    for k_block in range(0, TERMS * pitch, BLOCK_K):
        k = k_block + tl.arange(0, BLOCK_K)
        has_term = k < TERMS * pitch
        term, channel = (k // pitch, k % pitch) if TERMS > 1 else (tl.zeros_like(k), k)
        if RUN > 1:
            tap, at = term, k[:, None] * x_strides[2] + start[None, :]
            a = tl.load(x + at, (k < inputs)[:, None] & has_row[None, :], 0.0).T
        else:
            offset, tap, has_term, is_inside = _terms(
                term, has_term, has_row, pixels, first_taps, sizes, x_strides, AXES
            )
            a = tl.load(x + (start[:, None] + (offset + channel)[None, :]), is_inside, 0.0)
        at = tap * weight_strides[2] + channel
        b = tl.load(filters[:, None] + at[None, :], has_column[:, None] & has_term[None, :], 0.0)
        if INTERPRETED:
            a, b = to_fp32(a), to_fp32(b)
        if SWAP:
            acc = tl.dot(b, a.T, acc, input_precision=PRECISION)
        else:
            acc = tl.dot(a, b.T, acc, input_precision=PRECISION)

    store_tile(
        acc.T if SWAP else acc, out, bias, bias_stride, image, place, plane, has_row & exists,
        column + group * outputs, has_column, groups * outputs, OUT_VECTOR, CHANNELS_LAST,
    )  # fmt: skip
