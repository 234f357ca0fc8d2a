"""Device code that moves tiles of a batch of matrices, by TMA or through pointers.

A kernel gets each tensor as a base (a pointer or a TMA descriptor) and a layout, both made by
`operands.Operand`. A layout holds compile-time flags, and then the strides of the slow axis, the
fast axis, the planes (bf16x3 components, or split-K partials) and the batch axes.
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
#: Offsets are computed in 64 bits.
WIDE = tl.constexpr(32)
#: The flags from this bit up hold an index into `hints.HINTS`, for accesses through pointers.
HINT_UNIT = tl.constexpr(64)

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
def batch_index(matrix, batch, INT64: tl.constexpr):
    """A matrix's index along each batch axis. `batch` holds their sizes, the fastest first."""
    index = ()
    for axis in tl.static_range(len(batch) - 1):
        index += (matrix % decode(batch[axis], INT64),)  # type: ignore[assignment]
        matrix //= decode(batch[axis], INT64)
    return index + (matrix,)  # noqa: RUF005 (Triton cannot unpack)


@device_function
def locate_tile(tile, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INT64: tl.constexpr):
    """A tile's batch index, origin and extent, by rows. `sizes` is rows, columns and the batch."""
    extent = (decode(sizes[0], INT64), decode(sizes[1], INT64))
    tiles_m, tiles_n = tl.cdiv(extent[0], ROWS), tl.cdiv(extent[1], COLUMNS)
    origin = (tile // tiles_n % tiles_m * ROWS, tile % tiles_n * COLUMNS)
    return batch_index(tile // tiles_n // tiles_m, sizes[2:], INT64), origin, extent


@device_function
def _addresses(base, layout, index, plane, origin, extent, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A tile's TMA coordinates, or else its pointers and mask. The slow axis comes first."""
    INT64: tl.constexpr = WIDE & layout[0]
    SLOW: tl.constexpr = 1 if TRANSPOSED & layout[0] else 0
    offset = plane * decode(layout[3], INT64)
    for axis in tl.static_range(4, len(layout)):
        offset += index[axis - 4] * decode(layout[axis], INT64)
    if TMA & layout[0]:
        return offset.to(tl.int32), origin[SLOW].to(tl.int32), origin[1 - SLOW].to(tl.int32)
    else:
        slow = origin[SLOW] + tl.arange(0, COLS if SLOW else ROWS)
        fast = origin[1 - SLOW] + tl.arange(0, ROWS if SLOW else COLS)
        starts = base + (offset + slow * decode(layout[1], INT64))[:, None]
        width = extent[1 - SLOW]
        if VECTORS & layout[0]:
            VECTOR: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
            pointers = tl.multiple_of(starts + fast[None, :], (16, 16))
            # Shows the compiler that no vector is partly masked. Only a packed copy has a width
            # that this changes, and its padding is zero.
            width = (width + (VECTOR - 1)) // VECTOR * VECTOR
        elif CONTIGUOUS & layout[0]:
            pointers = starts + fast[None, :]
        else:
            pointers = starts + (fast * decode(layout[2], INT64))[None, :]
        return pointers, (slow < extent[SLOW])[:, None] & (fast < width)[None, :]


@device_function
def load_tile(base, layout, index, plane, origin, extent, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The tile at `origin` of a matrix of size `extent`, with zeros beyond its edges."""
    HEIGHT: tl.constexpr = 1 if ONE_ROW & layout[0] else ROWS
    at = _addresses(base, layout, index, plane, origin, extent, HEIGHT, COLS)
    if not TMA & layout[0]:
        HINT: tl.constexpr = layout[0] // HINT_UNIT
        tile = tl.load(*at, other=0.0, cache_modifier=modifier(HINT), eviction_policy=policy(HINT))
    elif len(base.block_shape) == 2:
        tile = base.load(at[1:])
    else:
        tile = base.load(at).reshape(base.block_shape[1], base.block_shape[2])
    return tl.trans(tile) if TRANSPOSED & layout[0] else tile


@device_function
def store_tile(tile, base, layout, index, plane, origin, extent):
    """Rounds `tile` to the matrix's dtype and stores the part that lies inside `extent`."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    tile = _round_to(tile, base.dtype if TMA & layout[0] else base.dtype.element_ty)
    if TRANSPOSED & layout[0]:
        tile = tl.trans(tile)
    at = _addresses(base, layout, index, plane, origin, extent, ROWS, COLS)
    if not TMA & layout[0]:
        HINT: tl.constexpr = layout[0] // HINT_UNIT
        tl.store(at[0], tile, at[1], cache_modifier=modifier(HINT), eviction_policy=policy(HINT))
    elif len(base.block_shape) == 2:
        base.store(at[1:], tile)
    else:
        base.store(at, tile.reshape(1, tile.shape[0], tile.shape[1]))
