"""The kernel that copies an operand into aligned scratch: as it is, rounded to TF32, or split."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.tiles import (
    device_function,
    load_tile,
    pdl_wait,
    reveal,
    store_tile,
)


@device_function
def _round_off(x, BITS: tl.constexpr):
    """Rounds away the low bits of an fp32 value, keeping it finite, infinite, NaN or non-zero."""
    UNIT: tl.constexpr = 1 << BITS
    INFINITY: tl.constexpr = 0x7F800000
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    nearest = (size + (UNIT // 2 - 1) + ((size >> BITS) & 1)) & -UNIT
    # Infinity times the smallest subnormal is infinite, but times zero it would be NaN.
    finite = tl.where(size == 0, 0, tl.minimum(tl.maximum(nearest, UNIT), INFINITY - UNIT))
    special = tl.where(size == INFINITY, INFINITY, 0x7FC00000)
    return (tl.where(size < INFINITY, finite, special) | (bits ^ size)).to(tl.float32, bitcast=True)


@device_function
def cut(x):
    """x = hi + mid / 2^8 + lo / 2^16. Scaled so, the pieces of a subnormal fit bf16 too."""
    pieces = ()
    for _ in tl.static_range(3):
        piece = _round_off(x, 16)
        bits = (piece.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
        pieces += (bits.to(tl.bfloat16, bitcast=True),)  # type: ignore[assignment]
        x = tl.where(tl.abs(x) < float("inf"), (x - piece) * 256.0, 0.0)
    return pieces


@triton.jit(do_not_specialize_on_alignment=["source", "target"])
def pack_kernel(
    source, target, source_strides, target_strides, sizes,
    SOURCE: tl.constexpr, TARGET: tl.constexpr, METHOD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, WIDE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One tile per program. `sizes` is rows, columns and the batch."""
    pdl_wait(DEPENDENT)
    extent = (reveal(sizes[0], WIDE), reveal(sizes[1], WIDE))
    down, across = tl.cdiv(extent[0], ROWS), tl.cdiv(extent[1], COLUMNS)
    tile = tl.program_id(0)
    matrix = tile // across // down
    corner = (tile // across % down * ROWS, tile % across * COLUMNS)
    x = load_tile(
        source, source_strides, sizes, matrix, 0, corner, extent, ROWS, COLUMNS, SOURCE, WIDE
    )
    if METHOD == "pieces" and target.dtype.element_ty == tl.bfloat16:
        pieces = cut(x)
        for i in tl.static_range(3):
            store_tile(
                pieces[i], target, target_strides, sizes, matrix, i, corner, extent, TARGET, WIDE
            )
    else:
        if METHOD == "tf32":
            x = _round_off(x, 13)  # Tensor cores would truncate, which biases the sum.
        store_tile(x, target, target_strides, sizes, matrix, 0, corner, extent, TARGET, WIDE)
