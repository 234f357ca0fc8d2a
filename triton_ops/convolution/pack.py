"""The kernel that copies images or filters to scratch, with each pixel's channels adjacent."""

import triton
import triton.language as tl

from pmpp.triton_ops.convolution.taps import along_lanes, decoded
from pmpp.triton_ops.matmul.pack import round_off
from pmpp.triton_ops.matmul.tiles import pdl_wait


@triton.jit
def pack_images_kernel(
    target, source, counts, sizes, strides, TF32: tl.constexpr, RUN: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
    INT64: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`target` is (pixels, groups, `pitch`), with zeros after each group's channels.

    With a `RUN` above 1, the source's last axis is made of aligned runs of that many elements.
    """
    pixels, groups, channels, pitch = decoded(counts, INT64)
    pixels, pitch = pixels // RUN * RUN, pitch // VECTOR * VECTOR
    sizes, strides = decoded(sizes, INT64), decoded(strides, INT64, RUN)
    tiles = tl.cdiv(groups * pitch, BLOCK_CHANNELS)
    column = tl.program_id(0) % tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    pixel = tl.program_id(0) // tiles * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)

    LAST: tl.constexpr = len(sizes) - 1
    width = sizes[LAST] // RUN * RUN
    rest, offset = pixel // width, pixel % width * (1 if RUN > 1 else strides[3 + LAST])
    for axis in tl.static_range(LAST - 1, -1, -1):
        offset += rest % sizes[axis] * strides[3 + axis]
        rest //= sizes[axis]
    offset = along_lanes(rest * strides[0], offset, RUN)
    across = column // pitch * strides[1] + column % pitch * strides[2]
    inside = (column < groups * pitch)[:, None] & (pixel < pixels)[None, :]
    is_given = inside & (column % pitch < channels)[:, None]

    pdl_wait(PDL)
    tile = tl.load(source + (across[:, None] + offset[None, :]), is_given, 0.0)
    if TF32:
        tile = round_off(tile, 13)  # Tensor cores would truncate, which biases the sum.
    tl.store(target + (pixel[:, None] * (groups * pitch) + column[None, :]), tile.T, inside.T)
