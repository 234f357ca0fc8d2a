"""What a mask lets each query see, found on the device.

A row's *extent* is four numbers: its first visible key, one past its last, whether the mask is
all true or all zero between them, and the value at or below which an additive mask hides a key.
Causal, padding and window masks are fully told by their extents, so they are read only once.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait

#: An additive mask hides the keys that it puts this far below the row's best. Their weights would
#: be zero anyway, unless the scores were as large. It is under 10000, a common "minus infinity".
HIDING_GAP = tl.constexpr(8192.0)
#: Words in a stored extent. The fifth is the row's candidate for `first_key`.
WORDS = tl.constexpr(5)
NO_KEY = tl.constexpr(2**31 - 1)
LOG2_E = tl.constexpr(1.4426950408889634)
#: The mask entries that a CTA loads at once.
_BLOCK_ENTRIES = tl.constexpr(1024)
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@device_function
def _extents(rows, stride, counts, longest, BLOCK: tl.constexpr):
    """The extents of the first `counts` entries of the mask's `rows`."""
    SHAPE: tl.constexpr = (rows.shape[0], BLOCK)
    IS_BOOL: tl.constexpr = rows.dtype.element_ty == tl.int1
    rows, counts, lanes = rows[:, None], counts[:, None], tl.arange(0, BLOCK)[None, :]
    floor = tl.full([SHAPE[0]], float("-inf"), tl.float32)
    if not IS_BOOL:
        best = tl.full(SHAPE, float("-inf"), tl.float32)
        for start in range(0, longest, BLOCK):
            at = start + lanes
            best = tl.maximum(best, tl.load(rows + at * stride, at < counts, float("-inf")))
        top = tl.max(best, 1)
        # Where `top` is so large that subtracting the gap rounds to nothing, scaling lowers it.
        lower = tl.minimum(top - HIDING_GAP, tl.where(top < 0, top * 1.000001, top * 0.999999))
        floor = tl.where(top == float("inf"), floor, lower)
    first = tl.full(SHAPE, NO_KEY, tl.int32)
    end, unbiased = tl.full(SHAPE, 0, tl.int32), tl.full(SHAPE, 0, tl.int32)
    for start in range(0, longest, BLOCK):
        at = start + lanes
        if IS_BOOL:
            visible = tl.load(rows + at * stride, at < counts, False)
            unbiased += visible.to(tl.int32)
        else:
            bias = tl.load(rows + at * stride, at < counts, float("-inf")).to(tl.float32)
            visible = ~(bias <= floor[:, None])
            unbiased += (visible & (bias == 0)).to(tl.int32)
        first = tl.minimum(first, tl.where(visible, at, NO_KEY))
        end = tl.where(visible, at + 1, end)
    low, high = tl.min(first, 1), tl.max(end, 1)
    return low, high, tl.sum(unbiased, 1) >= high - low, floor


@triton.jit(do_not_specialize=range(2, 10), do_not_specialize_on_alignment=["mask"])
def attention_extents_kernel(
    mask, extents,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_rows: tl.int32, heads: tl.int32, keys: tl.int32, is_causal: tl.int32,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Fills `extents`, of shape (batch, heads, `WORDS`, rows). A CTA takes `ROWS` of a matrix."""
    blocks = (mask_rows + ROWS - 1) // ROWS
    matrix, query = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    query = tl.minimum(query + tl.arange(0, ROWS), mask_rows - 1)
    rows = mask + matrix // heads * mask_batch + matrix % heads * mask_head + query * mask_row
    pdl_wait(PDL)
    counts = tl.where(is_causal != 0, tl.minimum(keys, query + 1), keys)
    low, high, plain, floor = _extents(rows, mask_key, counts, keys, _BLOCK_ENTRIES // ROWS)
    # Models give a padded query every key, a large penalty on all, or only itself. Such rows must
    # not set the first key. A real query with one key need not, as a lone term has no order.
    is_penalized = (floor <= -2 * HIDING_GAP) & ~plain & (mask_rows > 1)
    is_padding = is_penalized | (high - 1 == low) | ((low == 0) & (high == keys))
    to = extents + matrix.to(tl.int64) * WORDS * mask_rows + query
    tl.store(to, low)
    tl.store(to + mask_rows, high)
    tl.store(to + 2 * mask_rows, plain.to(tl.int32))
    tl.store(to + 3 * mask_rows, floor.to(tl.int32, bitcast=True))
    tl.store(to + 4 * mask_rows, tl.where(is_padding, NO_KEY, low))


@device_function
def stored_extents(extents, query, rows):
    """The extents of these queries in one matrix. With one row, all share it."""
    at = extents + tl.minimum(query, rows - 1)
    floor = tl.load(at + 3 * rows).to(tl.float32, bitcast=True)
    return tl.load(at), tl.load(at + rows), tl.load(at + 2 * rows), floor


@device_function
def first_key(extents, rows):
    """A sequence's first key: the first that any query sees, padded queries apart."""
    first = tl.full([_BLOCK_ENTRIES], NO_KEY, tl.int32)
    for start in range(0, rows, _BLOCK_ENTRIES):
        at = start + tl.arange(0, _BLOCK_ENTRIES)
        first = tl.minimum(first, tl.load(extents + 4 * rows + at, at < rows, NO_KEY))
    least = tl.min(first)
    return tl.where(least == NO_KEY, 0, least)


@device_function
def apply(scores, entries, inside, floor):
    """`scores`, in base 2, under the mask's `entries`. A true or zero entry changes no bit."""
    if entries.dtype.element_ty == tl.int1:
        return tl.where(tl.load(entries, inside, False), scores, float("-inf"))
    else:
        bias = tl.load(entries, inside, float("-inf")).to(tl.float32)
        # A row that holds only the dtype's lowest value weighs its keys evenly, as in torch.
        scaled = tl.maximum(bias * LOG2_E, _LOWEST, propagate_nan=tl.PropagateNan.ALL)
        return tl.where(bias <= floor, float("-inf"), scores + scaled)
