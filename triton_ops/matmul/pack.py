"""The kernel that copies an operand to aligned scratch: as it is, as TF32, or as a bf16x3 split."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.tiles import (
    device_function,
    load_tile,
    locate_tile,
    pdl_wait,
    store_tile,
)


@device_function
def round_off(x, BITS: tl.constexpr):
    """Rounds away the low bits of an fp32 value, keeping it finite, infinite, NaN or non-zero."""
    UNIT: tl.constexpr = 1 << BITS
    INFINITY: tl.constexpr = 0x7F800000
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    nearest = (magnitude + (UNIT // 2 - 1) + ((magnitude >> BITS) & 1)) & -UNIT
    # Infinity times the smallest subnormal is infinite, but times zero it would be NaN.
    finite = tl.where(magnitude == 0, 0, tl.minimum(tl.maximum(nearest, UNIT), INFINITY - UNIT))
    special = tl.where(magnitude == INFINITY, INFINITY, 0x7FC00000)
    return (tl.where(magnitude < INFINITY, finite, special) | (bits ^ magnitude)).to(
        tl.float32, bitcast=True
    )


@device_function
def split_bf16x3(x):
    """x = hi + mid / 2^8 + lo / 2^16. With this scaling, a subnormal's components fit bf16 too."""
    components = ()
    for _ in tl.static_range(3):
        component = round_off(x, 16)
        bits = (component.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
        components += (bits.to(tl.bfloat16, bitcast=True),)  # type: ignore[assignment]
        x = tl.where(tl.abs(x) < float("inf"), (x - component) * 256.0, 0.0)
    return components


@triton.jit(do_not_specialize_on_alignment=["source", "target"])
def pack_kernel(
    source, target, source_layout, target_layout, sizes, METHOD: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, INT64: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile per program. `sizes` is rows, columns and the batch."""
    pdl_wait(PDL)
    index, origin, extent = locate_tile(tl.program_id(0), sizes, ROWS, COLS, INT64)
    x = load_tile(source, source_layout, index, 0, origin, extent, ROWS, COLS)
    if METHOD == "tf32":
        x = round_off(x, 13)  # Tensor cores would truncate, which biases the sum.
    planes = (x,) if x.dtype == target.dtype.element_ty else split_bf16x3(x)
    for plane in tl.static_range(len(planes)):
        store_tile(planes[plane], target, target_layout, index, plane, origin, extent)
