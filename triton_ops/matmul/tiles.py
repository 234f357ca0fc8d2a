"""Device code that moves tiles of a batch of matrices, by TMA or through pointers.

A kernel gets each tensor as a base (a pointer or a TMA descriptor), a tuple of strides and
compile-time access flags, all made by `operands.Operand`. The strides are those of the slow axis,
the fast axis, the planes (bf16x3 components, or split-K partials) and then the batch axes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pmpp.triton_ops.hints import modifier, policy

#: The base is a TMA descriptor, and plane and batch strides count steps of its first axis.
TMA = tl.constexpr(1)
#: The fast axis is contiguous and made of whole, aligned 16-byte vectors.
VECTORS = tl.constexpr(2)
#: The fast axis is contiguous, at any alignment.
CONTIGUOUS = tl.constexpr(4)
#: The fast axis runs down a column.
TRANSPOSED = tl.constexpr(8)
#: All rows are the same one.
ONE_ROW = tl.constexpr(16)
#: The flags from this bit up hold an index into `hints.HINTS`, for accesses through pointers.
HINT_UNIT = tl.constexpr(32)

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
#: The interpreter runs plain functions as they are, and much faster than jitted ones.
device_function = (lambda function: function) if INTERPRETED else triton.jit


def encode(*values: int) -> tuple[int, ...]:
    """Complements integers, so that Triton does not specialise on them. A kernel calls `decode`.

    Triton compiles a variant for each tuple member that is 1 or a multiple of 16, whatever
    `do_not_specialize` says. Complements are never 1 and seldom multiples of 16.
    """
    return tuple(~value for value in values)


@device_function
def decode(encoded, INT64: tl.constexpr):
    """One integer from `encode`, in 64 bits if `INT64`, which carries over to every offset."""
    return -1 - tl.cast(encoded, tl.int64 if INT64 else tl.int32)


@device_function
def pdl_wait(PDL: tl.constexpr):
    """Programmatic dependent launch: waits for the previous kernel, and lets the next one start.

    It must precede any access to global memory.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@device_function
def to_fp32(x):
    """Converts to fp32. The interpreter's own bf16 conversions are wrong."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@device_function
def _round_to(x, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@device_function
def _matrix_offset(strides, sizes, matrix, plane, INT64: tl.constexpr):
    """`sizes` ends with the batch sizes, of which there are as many as batch strides."""
    offset = plane * decode(strides[2], INT64)
    for axis in tl.static_range(3, len(strides)):
        if axis == len(strides) - 1:
            offset += matrix * decode(strides[axis], INT64)
        else:
            size = decode(sizes[len(sizes) - len(strides) + axis], INT64)
            offset += matrix % size * decode(strides[axis], INT64)
            matrix //= size
    return offset


@device_function
def _addresses(
    base, strides, offset, origin, extent, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACCESS: tl.constexpr, INT64: tl.constexpr,
):  # fmt: skip
    """The pointers and mask of a tile, with the slow axis first."""
    SLOW: tl.constexpr = 1 if TRANSPOSED & ACCESS else 0
    slow = origin[SLOW] + tl.arange(0, COLUMNS if SLOW else ROWS)
    fast = origin[1 - SLOW] + tl.arange(0, ROWS if SLOW else COLUMNS)
    starts = base + (offset + slow * decode(strides[0], INT64))[:, None]
    width = extent[1 - SLOW]
    if VECTORS & ACCESS:
        VECTOR: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
        pointers = tl.multiple_of(starts + fast[None, :], (16, 16))
        # Shows the compiler that no vector is partly masked. Only a packed copy has a width that
        # this changes, and its padding is zero.
        width = (width + (VECTOR - 1)) // VECTOR * VECTOR
    elif CONTIGUOUS & ACCESS:
        pointers = starts + fast[None, :]
    else:
        pointers = starts + (fast * decode(strides[1], INT64))[None, :]
    return pointers, (slow < extent[SLOW])[:, None] & (fast < width)[None, :]


@device_function
def _coordinates(offset, origin, ACCESS: tl.constexpr):
    SLOW: tl.constexpr = 1 if TRANSPOSED & ACCESS else 0
    return offset.to(tl.int32), origin[SLOW].to(tl.int32), origin[1 - SLOW].to(tl.int32)


@device_function
def load_tile(
    base, strides, sizes, matrix, plane, origin, extent, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, ACCESS: tl.constexpr, INT64: tl.constexpr,
):  # fmt: skip
    """The tile at `origin` of a matrix of size `extent`, with zeros beyond its edges."""
    offset = _matrix_offset(strides, sizes, matrix, plane, INT64)
    if TMA & ACCESS:
        layer, slow, fast = _coordinates(offset, origin, ACCESS)
        if len(base.block_shape) == 2:
            tile = base.load([slow, fast])
        else:
            tile = base.load([layer, slow, fast]).reshape(base.block_shape[1], base.block_shape[2])
    else:
        HEIGHT: tl.constexpr = 1 if ONE_ROW & ACCESS else ROWS
        pointers, mask = _addresses(
            base, strides, offset, origin, extent, HEIGHT, COLUMNS, ACCESS, INT64
        )
        HINT: tl.constexpr = ACCESS // HINT_UNIT
        tile = tl.load(
            pointers, mask, other=0.0, cache_modifier=modifier(HINT), eviction_policy=policy(HINT)
        )
    if TRANSPOSED & ACCESS:
        tile = tl.trans(tile)
    return tile


@device_function
def store_tile(
    tile, base, strides, sizes, matrix, plane, origin, extent, ACCESS: tl.constexpr,
    INT64: tl.constexpr,
):  # fmt: skip
    """Rounds `tile` to the matrix's dtype and stores the part that lies inside `extent`."""
    offset = _matrix_offset(strides, sizes, matrix, plane, INT64)
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    tile = _round_to(tile, base.dtype if TMA & ACCESS else base.dtype.element_ty)
    if TRANSPOSED & ACCESS:
        tile = tl.trans(tile)
    if TMA & ACCESS:
        layer, slow, fast = _coordinates(offset, origin, ACCESS)
        if len(base.block_shape) == 2:
            base.store([slow, fast], tile)
        else:
            base.store([layer, slow, fast], tile.reshape(1, tile.shape[0], tile.shape[1]))
    else:
        pointers, mask = _addresses(
            base, strides, offset, origin, extent, ROWS, COLUMNS, ACCESS, INT64
        )
        HINT: tl.constexpr = ACCESS // HINT_UNIT
        tl.store(pointers, tile, mask, cache_modifier=modifier(HINT), eviction_policy=policy(HINT))
