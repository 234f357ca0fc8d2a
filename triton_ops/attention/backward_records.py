"""The queries' records, which are all that the backward kernels know of lengths and windows.

A record is `FIELDS` words, each in a row of its own for every head. A *summary* of `TILE` records
says which keys any of those queries sees, and which keys all of them see.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.attention.lengths import around, clamp, entry, keys_of
from pmpp.triton_ops.attention.masks import LOG2_E, NO_KEY
from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait

#: The log-sum-exp in base 2, delta, the first key, one past the last, the value at or below which
#: a mask hides a key, and whether the mask's entries have absorbed the scores.
FIELDS = tl.constexpr(6)
#: The lowest key and the highest, the same for the keys that need no masking, and whether the
#: mask's entries must be read.
SUMMARY = tl.constexpr(5)
#: Beside a mask's entry of this size, fp32 has no bit left for a score.
_ABSORBING = tl.constexpr(2.0**24)
_COLUMNS = tl.constexpr(64)


@device_function
def _band(cu_q, cu_k, seqused_k, sequences, band, batch, query, queries, keys):
    """The keys that the lengths and the band let each query see. A list comes with its strides."""
    zeros = tl.zeros_like(query)
    sequence, count, first, used = batch + zeros, queries, zeros, keys + zeros
    is_listed = query >= 0
    if cu_q[0] is not None:
        token, sequence, end = batch * queries + query, zeros, sequences + zeros
        while tl.max(end - sequence) > 0:
            middle = tl.minimum((sequence + end) // 2, sequences - 1)
            is_before = entry(*cu_q, 0, middle + 1) <= token
            sequence = tl.where(is_before & (sequence < end), middle + 1, sequence)
            end = tl.where(is_before, end, tl.maximum(middle, sequence))
        is_listed, sequence = sequence < sequences, tl.minimum(sequence, sequences - 1)
        start = entry(*cu_q, 0, sequence)
        query, count = token - start, entry(*cu_q, 0, sequence + 1) - start
        first, used = keys_of(sequence, *cu_k)
        first -= batch * keys
    if seqused_k[0] is not None:
        used = clamp(entry(*seqused_k, 0, sequence), 0, keys)
    diagonal = first + query + tl.where(band[2] != 0, used - count, 0)
    end = tl.where(is_listed, tl.minimum(first + used, keys), 0)
    return around(diagonal, band[0], band[1], tl.maximum(first, 0), end)


@triton.jit(do_not_specialize=range(11, 36), do_not_specialize_on_alignment=range(2, 8))
def attention_records_kernel(
    grad, result, lse, mask, extents, cu_seqlens_q, cu_seqlens_k, seqused_k,
    deltas, records, summaries,
    grad_batch: tl.int64, grad_head: tl.int64, grad_row: tl.int64, grad_column: tl.int64,
    result_batch: tl.int64, result_head: tl.int64, result_row: tl.int64, result_column: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_column: tl.int64,
    lse_batch: tl.int64, lse_head: tl.int64, lse_row: tl.int64,
    extents_batch: tl.int64, extents_head: tl.int64, extents_row: tl.int64,
    sequences: tl.int32, left: tl.int32, right: tl.int32, lower_right: tl.int32,
    heads: tl.int32, queries: tl.int32, keys: tl.int32,
    cu_seqlens_q_strides, cu_seqlens_k_strides, seqused_k_strides,
    VALUE_SIZE: tl.constexpr, VECTOR: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A CTA takes `TILE` queries of a head. Strides of `grad` and `result` count `VECTOR`s."""
    if VECTOR > 1:
        grad_column, result_column = 1, 1
    tiles = tl.cdiv(queries, TILE)
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    batch, head, rows = matrix // heads, matrix % heads, tile * TILE + tl.arange(0, TILE)
    query = tl.minimum(rows, queries - 1)
    grad += (batch * grad_batch + head * grad_head + query * grad_row)[:, None] * VECTOR
    result += (batch * result_batch + head * result_head + query * result_row)[:, None] * VECTOR

    pdl_wait(PDL)
    delta, nonzero = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    for start in tl.static_range(0, VALUE_SIZE, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)[None, :]
        x = tl.load(grad + columns * grad_column, columns < VALUE_SIZE, 0.0).to(tl.float32)
        y = tl.load(result + columns * result_column, columns < VALUE_SIZE, 0.0).to(tl.float32)
        delta, nonzero = delta + tl.sum(x * y, 1), nonzero + tl.sum((x != 0).to(tl.int32), 1)
    total = tl.load(lse + batch * lse_batch + head * lse_head + query * lse_row)

    threshold, is_interval = tl.full([TILE], float("-inf"), tl.float32), rows >= 0
    if mask is None:
        low, high = _band(
            (cu_seqlens_q, cu_seqlens_q_strides), (cu_seqlens_k, cu_seqlens_k_strides),
            (seqused_k, seqused_k_strides), sequences, (left, right, lower_right),
            batch.to(tl.int32), query, queries, keys,
        )  # fmt: skip
    else:
        extents += 4 * (batch * extents_batch + head * extents_head + query * extents_row)
        low, high, is_interval = tl.load(extents), tl.load(extents + 1), tl.load(extents + 3) != 0
        threshold = tl.load(extents + 2).to(tl.float32, bitcast=True)
    # A row whose result has no gradient is taken to see nothing, so a padded query may hold NaN.
    is_live = (nonzero > 0) & (low < high) & (rows < queries)
    low, high = tl.where(is_live, low, NO_KEY), tl.where(is_live, high, 0)
    if deltas is not None:
        tl.store(deltas + matrix * queries + rows, tl.where(is_live, delta, 0.0), rows < queries)

    # Such a row's forward has weighed its keys evenly, and its log-sum-exp has lost their count.
    is_absorbed = rows < 0
    if mask is not None:  # noqa: SIM102  (Only this condition is known when compiling.)
        if mask.dtype.element_ty != tl.int1:
            is_absorbed = (
                is_live & (tl.abs(total) >= _ABSORBING) & (tl.abs(threshold) >= _ABSORBING)
            )
            mask += (batch * mask_batch + head * mask_head + query * mask_row)[:, None]
            count = tl.zeros([TILE], tl.int32)
            for start in range(0, tl.max(tl.where(is_absorbed, high, 0)), _COLUMNS):
                key = start + tl.arange(0, _COLUMNS)[None, :]
                inside = (key >= low[:, None]) & (key < high[:, None])
                bias = tl.load(mask + key * mask_column, inside, float("-inf")).to(tl.float32)
                count += tl.sum((bias > threshold[:, None]).to(tl.int32), 1)
            total = tl.where(is_absorbed, tl.log(tl.maximum(count, 1).to(tl.float32)), total)
    # A row that has met NaN or infinity makes P infinite at the keys that it sees.
    is_finite = tl.abs(total + delta) < float("inf")
    total, delta = tl.where(is_finite, total, -1e30), tl.where(is_finite, delta, 0.0)

    step = tiles * TILE
    records += matrix * FIELDS * step + rows
    tl.store(records, (total * LOG2_E).to(tl.int32, bitcast=True))
    tl.store(records + step, delta.to(tl.int32, bitcast=True))
    tl.store(records + 2 * step, low)
    tl.store(records + 3 * step, high)
    tl.store(records + 4 * step, threshold.to(tl.int32, bitcast=True))
    tl.store(records + 5 * step, is_absorbed.to(tl.int32))
    summaries += matrix * SUMMARY * tiles + tile
    tl.store(summaries, tl.min(low))
    tl.store(summaries + tiles, tl.max(high))
    tl.store(summaries + 2 * tiles, tl.max(low))
    tl.store(summaries + 3 * tiles, tl.min(tl.where(is_interval, high, 0)))
    tl.store(summaries + 4 * tiles, tl.max((is_live & ~is_interval).to(tl.int32)))


@device_function
def load_records(records, matrix, rows, tiles, TILE: tl.constexpr):
    """The records of `rows`, in their shape. A field that is not used costs nothing."""
    step = tiles * TILE
    records += matrix * FIELDS * step + rows
    return (
        tl.load(records).to(tl.float32, bitcast=True),
        tl.load(records + step).to(tl.float32, bitcast=True),
        tl.load(records + 2 * step),
        tl.load(records + 3 * step),
        tl.load(records + 4 * step).to(tl.float32, bitcast=True),
        tl.load(records + 5 * step) != 0,
    )


@device_function
def load_summaries(summaries, matrix, tile, tiles):
    summaries += matrix * SUMMARY * tiles + tile
    return (
        tl.load(summaries),
        tl.load(summaries + tiles),
        tl.load(summaries + 2 * tiles),
        tl.load(summaries + 3 * tiles),
        tl.load(summaries + 4 * tiles) != 0,
    )
