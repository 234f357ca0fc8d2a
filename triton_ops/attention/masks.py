"""What a mask lets each query see, found on the device.

These kernels write what `scan.cuh` and `sequences.cuh` in `csrc/kernels/attention/` do, where the
rules are explained. For each row that is an *extent* in the mask's own columns, and a *span*, which
also names the row's sequence and counts keys along the matrix's *key list* if there are holes.
Causal, padding and window masks are fully told by these, so they are read only once.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.attention.lengths import around, entry
from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait

NO_KEY = tl.constexpr(2**31 - 1)
LOG2_E = tl.constexpr(1.4426950408889634)
_GAP, _SLOPE_MARGIN, _SLOPE_GAP = map(tl.constexpr, (8192.0, 1024.0, 2.0**24))
_NARROW, _WIDE, _SOLID, _GAPPED = map(tl.constexpr, range(4))
#: The mask entries that a CTA loads at once.
BLOCK_ENTRIES = tl.constexpr(1024)
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@device_function
def parts(words, matrix, matrices, rows, keys):
    """Where one matrix's extents, spans and key list lie in a scan's result."""
    matrix, all_rows = matrix.to(tl.int64), matrices.to(tl.int64) * rows
    extents = words + 4 * matrix * rows
    return extents, extents + 4 * all_rows, words + 8 * all_rows + matrix * keys


@device_function
def load_words(words, index):
    """The four words of an extent or a span."""
    at = words + 4 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@device_function
def _store_words(words, index, values, where):
    for word in tl.static_range(4):
        tl.store(words + 4 * index + word, values[word].to(tl.int32), where)


@device_function
def _bias(entries, inside):
    """A mask's entries as what they add to the scores; minus infinity where not `inside`."""
    if entries.dtype.element_ty == tl.int1:
        return tl.where(tl.load(entries, inside, False), 0.0, float("-inf"))
    else:
        return tl.load(entries, inside, float("-inf")).to(tl.float32)


@device_function
def _below(largest, gap):
    """`largest - gap`, rounded down."""
    lower = largest - gap
    step = tl.where(lower < 0, 1, -1)
    is_rounded_up = largest.to(tl.float64) - lower.to(tl.float64) < gap
    next_lower = (lower.to(tl.int32, bitcast=True) + step).to(tl.float32, bitcast=True)
    return tl.where(is_rounded_up, next_lower, lower)


@device_function
def _thresholds(rows, stride, begins, ends, BLOCK: tl.constexpr):
    """For each additive row: its largest entry, and that at or below which keys are hidden."""
    lanes, first, last = tl.arange(0, BLOCK)[None, :], tl.min(begins), tl.max(ends)
    best = tl.full([rows.shape[0], BLOCK], float("-inf"), tl.float32)
    for start in range(first, last, BLOCK):
        at = start + lanes
        bias = _bias(rows + at * stride, (at >= begins) & (at < ends))
        best = tl.where(bias > best, bias, best)
    largest = tl.max(best, 1)
    is_finite = tl.abs(largest) < float("inf")
    top = tl.where(is_finite, largest, 0.0)
    near, far = _below(top, _GAP), _below(top, _SLOPE_GAP)
    if rows.dtype.element_ty == tl.float16:
        far = tl.minimum(tl.maximum(far, -65504.0), near)
    least = tl.full(best.shape, float("inf"), tl.float32)
    for start in range(first, last, BLOCK):
        at = start + lanes
        bias = _bias(rows + at * stride, (at >= begins) & (at < ends))
        least = tl.where((bias > near[:, None]) & (bias < least), bias, least)
    slopes = top - tl.min(least, 1) > _GAP - _SLOPE_MARGIN
    return largest, tl.where(is_finite, tl.where(slopes, far, near), float("-inf"))


@triton.jit(do_not_specialize=range(4, 14), do_not_specialize_on_alignment=["mask", "seqused_k"])
def attention_extents_kernel(
    mask, extents, notes, seqused_k,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_rows: tl.int32, heads: tl.int32, keys: tl.int32,
    left: tl.int32, right: tl.int32, lower_right: tl.int32, seqused_k_strides,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Writes the extent of `ROWS` rows of a matrix, and a note of each: its role and its zeros."""
    BLOCK: tl.constexpr = BLOCK_ENTRIES // ROWS
    blocks = (mask_rows + ROWS - 1) // ROWS
    matrix, query = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
    query = tl.minimum(query + tl.arange(0, ROWS), mask_rows - 1)
    rows = mask + matrix // heads * mask_batch + matrix % heads * mask_head + query * mask_row
    pdl_wait(PDL)
    used = keys
    if seqused_k is not None:
        used = tl.maximum(
            tl.minimum(entry(seqused_k, seqused_k_strides, 0, matrix // heads), keys), 0
        )
    diagonal = query + tl.where(lower_right != 0, used - mask_rows, 0)
    begins, ends = around(diagonal[:, None], left, right, 0, used)
    rows = rows[:, None]
    largest, threshold = tl.zeros([ROWS], tl.float32), tl.full([ROWS], float("-inf"), tl.float32)
    if mask.dtype.element_ty != tl.int1:
        largest, threshold = _thresholds(rows, mask_key, begins, ends, BLOCK)

    lows, highs = tl.full([ROWS, BLOCK], NO_KEY, tl.int32), tl.zeros([ROWS, BLOCK], tl.int32)
    shown, zeros = tl.zeros([ROWS, BLOCK], tl.int32), tl.zeros([ROWS, BLOCK], tl.int32)
    for start in range(tl.min(begins), tl.max(ends), BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        bias = _bias(rows + at * mask_key, (at >= begins) & (at < ends))
        is_shown = ~(bias <= threshold[:, None])
        shown += is_shown.to(tl.int32)
        zeros += (is_shown & (bias == 0)).to(tl.int32)
        lows = tl.minimum(lows, tl.where(is_shown, at, NO_KEY))
        highs = tl.where(is_shown, at + 1, highs)
    low, high, visible, neutral = (
        tl.min(lows, 1),
        tl.max(highs, 1),
        tl.sum(shown, 1),
        tl.sum(zeros, 1),
    )
    is_wide = ((visible == keys) | (largest <= -_GAP)) & (mask_rows > 1)
    role = tl.where(is_wide, _WIDE, tl.where(visible < high - low, _GAPPED, _SOLID))
    index = matrix.to(tl.int64) * mask_rows + query
    words = low, high, threshold.to(tl.int32, bitcast=True), neutral >= high - low
    _store_words(extents, index, words, True)
    tl.store(notes + 2 * index, tl.where(visible <= 1, _NARROW, role))
    tl.store(notes + 2 * index + 1, neutral)


@device_function
def _has_gaps(notes, rows):
    found = tl.zeros([BLOCK_ENTRIES], tl.int32)
    for start in range(0, rows, BLOCK_ENTRIES):
        row = start + tl.arange(0, BLOCK_ENTRIES)
        found |= (tl.load(notes + 2 * row, row < rows, _NARROW) == _GAPPED).to(tl.int32)
    return tl.max(found) != 0


@device_function
def _are_seen(columns, at, mask_row, extents, notes, rows, ROWS: tl.constexpr):
    """For the keys `at`, whose entries in the first row are `columns`: does a real row see each?"""
    seen = tl.zeros([ROWS, at.shape[0]], tl.int32)
    for start in range(0, rows, ROWS):
        row = tl.minimum(start + tl.arange(0, ROWS), rows - 1)[:, None]
        low, high, threshold, _ = load_words(extents, row)
        inside = (tl.load(notes + 2 * row) >= _SOLID) & (at[None, :] >= low) & (at[None, :] < high)
        bias = _bias(columns[None, :] + row * mask_row, inside)
        seen |= (~(bias <= threshold.to(tl.float32, bitcast=True))).to(tl.int32)
    return tl.max(seen, 0)


@triton.jit(do_not_specialize=range(4, 11), do_not_specialize_on_alignment=["mask"])
def attention_seen_kernel(
    mask, extents, notes, places,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_rows: tl.int32, heads: tl.int32, keys: tl.int32,
    KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """In a matrix with gaps, sets `KEYS` of `places` to whether a real row sees the key."""
    blocks = tl.cdiv(keys, KEYS)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * KEYS + tl.arange(0, KEYS)
    columns = mask + matrix // heads * mask_batch + matrix % heads * mask_head + at * mask_key
    extents, notes = extents + 4 * matrix * mask_rows, notes + 2 * matrix * mask_rows
    pdl_wait(PDL)
    if _has_gaps(notes, mask_rows):
        seen = _are_seen(columns, at, mask_row, extents, notes, mask_rows, BLOCK_ENTRIES // KEYS)
        tl.store(places + matrix * keys + at, seen, at < keys)


@device_function
def _is_real(extents, notes, row, rows):
    exists = (row >= 0) & (row < rows)
    role = tl.load(notes + 2 * row, exists, _NARROW)
    drops_keys = tl.load(extents + 4 * (row + 1), exists & (row + 1 < rows), 0) == 1
    drops_keys &= tl.load(extents + 4 * (row + 2), exists & (row + 2 < rows), 2) == 2
    drops_keys &= tl.load(extents + 4 * row + 3, exists, 0) != 0
    return (role >= _SOLID) | ((role == _WIDE) & drops_keys) | (exists & (rows == 1))


@triton.jit  # The interpreter scans only with such a function.
def _later(first, second):
    return tl.maximum(first, second)


@device_function
def _place_of(places, key, exists, has_holes):
    is_listed = tl.where(has_holes, exists, False)
    return tl.where(is_listed, tl.load(places + key, is_listed, 0), key)


@triton.jit(do_not_specialize=range(4, 12), do_not_specialize_on_alignment=["mask"])
def attention_sequences_kernel(
    mask, extents, notes, places,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_rows: tl.int32, heads: tl.int32, keys: tl.int32, matrices: tl.int32,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Writes a matrix's key list and spans. With one row, `attention_seen_kernel` need not run."""
    matrix = tl.program_id(0).to(tl.int64)
    mask += matrix // heads * mask_batch + matrix % heads * mask_head
    extents, spans, key_list = parts(extents, matrix, matrices, mask_rows, keys)
    notes, places = notes + 2 * matrix * mask_rows, places + matrix * keys
    pdl_wait(PDL)

    has_gaps, count = _has_gaps(notes, mask_rows), 0
    for start in range(0, keys, BLOCK_ENTRIES):
        at = start + tl.arange(0, BLOCK_ENTRIES)
        if ROWS == 1:
            seen = _are_seen(mask + at * mask_key, at, 0, extents, notes, 1, 1)
        else:
            seen = tl.load(places + at, at < tl.where(has_gaps, keys, 0), 0)
        seen = tl.where(has_gaps, seen, (at < keys).to(tl.int32))
        before = count + tl.cumsum(seen, 0) - seen
        place = tl.where(seen != 0, before, keys - 1 - (at - before))
        tl.store(key_list + place, at, at < keys)
        tl.store(places + at, place, at < keys)
        count += tl.sum(seen)
    tl.debug_barrier()
    has_holes = tl.load(key_list + count - 1) - tl.load(key_list) >= count

    first_real = mask_rows
    for start in range(0, mask_rows, ROWS):
        row = start + tl.arange(0, ROWS)
        real = _is_real(extents, notes, row, mask_rows)
        first_real = tl.minimum(first_real, tl.min(tl.where(real, row, mask_rows)))
    last_real, last_start = -1, tl.where(first_real < mask_rows, first_real, -1)
    for start in range(0, mask_rows, ROWS):
        row = start + tl.arange(0, ROWS)
        earlier = tl.where(_is_real(extents, notes, row - 1, mask_rows), row - 1, last_real)
        earlier = tl.associative_scan(earlier, 0, _later)
        own = tl.minimum(row, mask_rows - 1)
        low, high, _, _ = load_words(extents, own)
        last_low, last_high, _, _ = load_words(extents, tl.maximum(earlier, 0))
        starts = _is_real(extents, notes, row, mask_rows) & (earlier >= 0)
        starts &= (low >= last_high) | (high <= last_low)
        first = tl.associative_scan(tl.where(starts, row, last_start), 0, _later)
        last_real, last_start = tl.max(earlier), tl.max(first)

        origin = tl.load(extents + 4 * first, first >= 0, NO_KEY)
        origin = _place_of(places, origin, origin != NO_KEY, has_holes)
        sees_any = low < high
        is_wide = has_holes & (tl.load(notes + 2 * own) == _WIDE)
        low = tl.where(is_wide, 0, _place_of(places, low, sees_any, has_holes))
        high = tl.where(is_wide, keys, _place_of(places, high - 1, sees_any, has_holes) + 1)
        bits = (tl.load(notes + 2 * own + 1) >= high - low).to(tl.int32)
        bits += 2 * has_holes.to(tl.int32) + 4 * tl.maximum(first, 0)
        origin = tl.where(origin == NO_KEY, 0, origin)
        _store_words(spans, row, (low, high, origin, bits), row < mask_rows)


@device_function
def sequence_of(spans, query, rows):
    """The origin and the first real row of the query's sequence, and whether there are holes."""
    _, _, origin, bits = load_words(spans, tl.minimum(query, rows - 1))
    return origin, bits >> 2, bits & 2 != 0


@device_function
def apply(scores, inside, column, rows, stride, extents, row):
    """`scores`, in base 2, under the mask's `rows`. A true or zero entry changes no bit."""
    low, high, threshold, _ = load_words(extents, row[:, None])
    entries = rows[:, None] + column[None, :] * stride
    bias = _bias(entries, inside & (column[None, :] >= low) & (column[None, :] < high))
    if entries.dtype.element_ty != tl.int1:
        # A row that holds only the dtype's lowest value weighs its keys evenly, as in torch.
        scores += tl.maximum(bias * LOG2_E, _LOWEST, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(bias <= threshold.to(tl.float32, bitcast=True), float("-inf"), scores)
