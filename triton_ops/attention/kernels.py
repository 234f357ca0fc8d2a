"""Fused attention whose bits depend only on a query and the keys that it sees.

Keys go in tiles of `BLOCK_N`, counted from the sequence's first key and without its holes, so
padding shifts nothing, and a masked key adds an exact zero. Every `CHUNK` keys the online softmax
starts afresh, and the chunks' states are combined in order. So chunks may also run in separate CTAs
(split-KV), which `attention_combine_kernel` then combines to the same bits.

A CTA's rows are (query, head) pairs, over `pack_gqa` heads that share their keys (PackGQA).
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from pmpp.triton_ops.attention import lengths, masks, softmax
from pmpp.triton_ops.attention.lengths import clamp, entry
from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait


@device_function
def _load_rows(rows, inside, step, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The first `SIZE` columns of `rows`, and zeros for those that are not `inside`."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + columns * step, inside[:, None] & (columns < SIZE), 0.0)


@device_function
def dot(a, b, acc):
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@device_function
def _store(out, lse, sinks, row, sink_index, live, state, SIZE: tl.constexpr):
    acc, row_max, row_sum = state
    if sinks is not None:  # A sink is a last chunk with one key, whose value is zero.
        sink = tl.load(sinks + sink_index).to(tl.float32) * masks.LOG2_E
        acc, row_max, row_sum = softmax.combine(
            acc, row_max, row_sum, tl.zeros_like(acc), sink, 1.0
        )
    result, row_lse = softmax.finish(acc, row_max, row_sum)
    columns = tl.arange(0, result.shape[1])[None, :]
    tl.store(out[:, None] + columns, result, live[:, None] & (columns < SIZE))
    tl.store(lse + row, row_lse, live)


@device_function
def _tiles(origin, begins, ends, chunk, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr):
    """Where chunks are counted from, and the first and last tile: of `chunk`, or of all chunks."""
    low, high = tl.min(begins), tl.max(ends)
    low, end = tl.where(low < high, low, origin), tl.where(low < high, high, origin)
    # Chunks before the first key change nothing, so the origin moves past them.
    origin += tl.maximum(low - origin, 0) & -CHUNK
    begin = origin + ((low - origin) & -BLOCK_N)
    if chunk is not None:
        # Keys before the origin, which only padded queries see, join the first chunk.
        begin = tl.where(chunk == 0, begin, origin + chunk * CHUNK)
        end = tl.minimum(end, origin + (chunk + 1) * CHUNK)
    return origin, begin, end


@device_function
def _walk(
    q_tile, k, v, batch, pages, seen, mask, scale, softcap, origin, begin, end, holes,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
    COMBINES: tl.constexpr, SCREENED: tl.constexpr,
):  # fmt: skip
    """The softmax state of the rows of `q_tile`, after the keys from `begin` to `end`.

    `k` and `v` each have an address, and the strides of a batch entry, a row and a column. `pages`,
    `holes`, `mask` and `softcap` are tuples, which are empty if there is no such thing.
    """
    # Each row sees keys from `begins` to `ends`, and if it is `plain` it sees all of them.
    begins, ends, plain = seen
    low, high = tl.min(begins), tl.max(ends)
    all_low, all_high = tl.max(begins), tl.where(plain, tl.min(ends), 0)
    acc, row_max, row_sum = softmax.empty(q_tile.shape[0], VALUE_WIDTH)
    total_acc, total_max, total_sum = softmax.empty(q_tile.shape[0], VALUE_WIDTH)
    for start in tl.range(begin, end, BLOCK_N, num_stages=1 if SCREENED else None):
        at = start + tl.arange(0, BLOCK_N)
        page, column, is_seen = lengths.look_up(at, (at >= low) & (at < high), batch, pages, holes)
        k_rows = k[0] + (page * k[1] + column * k[2]) * VECTOR
        scores = dot(q_tile, _load_rows(k_rows, is_seen, k[3], KEY_SIZE, q_tile.shape[1]).T, None)
        if len(softcap) == 0:
            scores *= scale * masks.LOG2_E
        else:
            scores = softmax.cap(scores, scale * masks.LOG2_E, softcap[0] * masks.LOG2_E)
        if COMBINES:  # noqa: SIM102  (Only this condition is known when compiling.)
            if (start > origin) & ((start - origin) % CHUNK == 0):
                total_acc, total_max, total_sum = softmax.combine(
                    total_acc, total_max, total_sum, acc, row_max, row_sum
                )
                acc, row_max, row_sum = softmax.empty(q_tile.shape[0], VALUE_WIDTH)
        # The branch also hides the mask's load from Triton, which would change the order of the
        # next product's sum to suit an 8-bit operand.
        if (start < all_low) | (start + BLOCK_N > all_high):
            inside = (at[None, :] >= begins[:, None]) & (at[None, :] < ends[:, None])
            scores = tl.where(inside, scores, float("-inf"))
            if len(mask) > 0:  # noqa: SIM102
                if not plain:
                    scores = masks.apply(scores, inside, column, *mask)
        v_rows = v[0] + (page * v[1] + column * v[2]) * VECTOR
        v_tile = _load_rows(v_rows, is_seen, v[3], VALUE_SIZE, VALUE_WIDTH)
        if SCREENED:
            v_tile, row_sum = softmax.screen(v_tile, scores, row_sum)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - softmax.safe_max(new_max)[:, None])
        rescale = tl.exp2(row_max - softmax.safe_max(new_max))
        row_max, row_sum = new_max, tl.fma(row_sum, rescale, softmax.row_sums(p))
        acc = dot(p.to(v_tile.dtype), v_tile, acc * rescale[:, None])
    if COMBINES:
        return softmax.combine(total_acc, total_max, total_sum, acc, row_max, row_sum)
    else:
        return acc, row_max, row_sum


@triton.jit(
    do_not_specialize=range(16, 53),
    do_not_specialize_on_alignment=[
        "mask", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "positions"
    ],
)  # fmt: skip
def attention_kernel(
    q, k, v, mask, extents, sinks, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, positions,
    out, lse, partials, scale: tl.float32, softcap: tl.float32,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, q_column: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64, k_column: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64, v_column: tl.int64,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64, sinks_step: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_batches: tl.int32, mask_heads: tl.int32, mask_rows: tl.int32,
    batches: tl.int32, heads: tl.int32, queries: tl.int32, keys: tl.int32, key_batches: tl.int32,
    capacity: tl.int32, sequences: tl.int32, left: tl.int32, right: tl.int32, lower_right: tl.int32,
    group: tl.int32, pack_gqa: tl.int32, blocks: tl.int32, chunks: tl.int32,
    cu_seqlens_q_strides, cu_seqlens_k_strides, seqused_k_strides, block_table_strides,
    positions_strides,
    KEY_SIZE: tl.constexpr, VALUE_START: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
    CAPS: tl.constexpr, COMBINES: tl.constexpr, SCREENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Strides of `q`, `k`, `v` and `out` count `VECTOR` elements. Above 1, rows are dense.

    With `partials`, a CTA takes one of `chunks` and stores its state there. `SCREENS` says that a
    CTA's queries may differ in the keys that they see.
    """
    if VECTOR > 1:
        q_column, k_column, v_column = 1, 1, 1
    chunk, item = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    block, pack = blocks - 1 - item % blocks, item // blocks  # Late queries see the most keys.
    packs, total = heads // pack_gqa, batches * queries
    entry_index, first_head = pack // packs, pack % packs * pack_gqa
    k += first_head // group * k_head * VECTOR
    v += first_head // group * v_head * VECTOR + VALUE_START * v_column
    pdl_wait(PDL)

    slots, stride = block + 1, 1
    if cu_seqlens_q is not None:
        used = lengths.used_sequences(cu_seqlens_q, cu_seqlens_q_strides, sequences, total)
        slots, stride = lengths.first_slot(total, used, pack_gqa, BLOCK_M) + 1, blocks
    if mask is not None:
        mask += entry_index * mask_batch + first_head * mask_head
        matrix = entry_index % mask_batches * mask_heads + first_head % mask_heads
        extents, spans, key_list = masks.parts(
            extents, matrix, mask_batches * mask_heads, mask_rows, keys
        )

    for slot in range(block, slots, stride):
        # The sequence has `count` queries from `first` on, and keys from `key_low` to `key_high`.
        sequence, first, count, pair = entry_index, entry_index * queries, queries, slot * BLOCK_M
        key_batch, key_low, key_count = entry_index, 0, capacity
        if cu_seqlens_q is not None:
            sequence, first, count, pair = lengths.block_at(
                slot, cu_seqlens_q, cu_seqlens_q_strides, used, total, pack_gqa, BLOCK_M
            )
            is_real, sequence = sequence < used, tl.minimum(sequence, sequences - 1)
        if cu_seqlens_k is not None:
            key_low, key_count = lengths.keys_of(sequence, cu_seqlens_k, cu_seqlens_k_strides)
            if block_table is None:
                key_batch = tl.minimum(key_low // keys, batches - 1)
            key_low = tl.minimum(key_low - key_batch * keys, capacity)
        if seqused_k is not None:
            key_count = entry(seqused_k, seqused_k_strides, 0, sequence)
        if cu_seqlens_q is not None:
            key_count = tl.where(is_real, key_count, 0)
        key_high = key_low + clamp(key_count, 0, capacity - key_low)
        diagonal = tl.where(lower_right != 0, key_high - count, key_low)
        pages = ()
        if block_table is not None:
            pages = block_table, block_table_strides, sequence, keys, key_batches

        # A mask may start new sequences within the block, and each gets a pass of its own.
        last_pair, passes = tl.minimum(pair + BLOCK_M, count * pack_gqa), 1
        if cu_seqlens_q is not None:
            passes = (pair < last_pair).to(tl.int32)
        if mask is not None and SCREENS:
            index = tl.minimum(pair + tl.arange(0, BLOCK_M), last_pair - 1) // pack_gqa
            earlier = tl.minimum(pair + tl.maximum(tl.arange(0, BLOCK_M) - 1, 0), last_pair - 1)
            anchors = masks.sequence_of(spans, index, mask_rows)[1]
            is_new = anchors != masks.sequence_of(spans, earlier // pack_gqa, mask_rows)[1]
            passes += tl.sum(is_new.to(tl.int32))
        for _ in range(passes):
            pairs, end_pair = pair + tl.arange(0, BLOCK_M), last_pair
            if mask is not None:
                origin, anchor, has_holes = masks.sequence_of(spans, pair // pack_gqa, mask_rows)
                if SCREENS:
                    is_own = masks.sequence_of(spans, pairs // pack_gqa, mask_rows)[1] == anchor
                    end_pair = tl.minimum(tl.min(tl.where(is_own, last_pair, pairs)), last_pair)
            live, pairs = pairs < end_pair, tl.minimum(pairs, end_pair - 1)
            index, head = pairs // pack_gqa, first_head + pairs % pack_gqa
            batch, query = (first + index) // queries, (first + index) % queries
            rows = q + (batch * q_batch + head * q_head + query * q_row) * VECTOR
            q_tile = _load_rows(rows, live, q_column, KEY_SIZE, KEY_WIDTH)

            # The anchor is the sequence's first real query.
            if mask is None:
                begins, ends = lengths.around(diagonal + index, left, right, key_low, key_high)
                anchor_low, anchor_high = lengths.around(diagonal, left, right, key_low, key_high)
                origin, anchor, seen = key_low, 0, (begins, ends, True)
                has_holes, holes, entries = False, (), ()
            else:
                own = tl.minimum(index, mask_rows - 1)
                begins, ends, _, flags = masks.load_words(spans, own)
                anchor_low, anchor_high, _, _ = masks.load_words(spans, anchor)
                seen = begins, ends, tl.min(flags & 1) != 0
                holes = key_list, has_holes
                entries = mask + query * mask_row, mask_key, extents, own
            if positions is not None:
                anchor += first
                position = entry(positions, positions_strides, anchor // queries, anchor % queries)
                slid = tl.minimum(anchor_low, anchor_high - 1 - clamp(position, 0, 1 << 30))
                origin = tl.where(anchor_low < anchor_high, slid, origin)
            origin, begin, end = _tiles(
                origin, begins, ends, None if partials is None else chunk, BLOCK_N, CHUNK
            )

            walk = (
                q_tile, (k, k_batch, k_row, k_column), (v, v_batch, v_row, v_column),
                key_batch, pages, seen, entries, scale, (softcap,) if CAPS else (), origin, begin,
            )  # fmt: skip
            # Looking keys up would keep Triton from loading them ahead, so holes get a walk of
            # their own. A masked key has a probability of zero, but zero times NaN is NaN. So that
            # walk also clears the values that are not finite, and a result that is NaN takes it.
            acc, row_max, row_sum = _walk(
                *walk, tl.where(has_holes, begin, end), (),
                KEY_SIZE, VALUE_SIZE, VALUE_WIDTH, VECTOR, BLOCK_N, CHUNK, COMBINES, False,
            )  # fmt: skip
            if SCREENS or mask is not None:  # noqa: SIM102
                if has_holes | (tl.max((acc != acc).to(tl.int32)) != 0):
                    acc, row_max, row_sum = _walk(
                        *walk, end, holes,
                        KEY_SIZE, VALUE_SIZE, VALUE_WIDTH, VECTOR, BLOCK_N, CHUNK, COMBINES,
                        SCREENS,
                    )  # fmt: skip

            row = (batch.to(tl.int64) * heads + head) * queries + query
            if partials is None:
                to = out + (batch * out_batch + head * out_head + query * out_row) * VECTOR
                state = acc, row_max, row_sum
                _store(
                    to + VALUE_START, lse, sinks, row, head * sinks_step, live, state, VALUE_SIZE
                )
            else:
                to = partials + (row * chunks + chunk) * (VALUE_SIZE + 4)
                columns = tl.arange(0, VALUE_WIDTH)[None, :]
                tl.store(to[:, None] + columns, acc, live[:, None] & (columns < VALUE_SIZE))
                tl.store(to + VALUE_SIZE, row_max, live)
                tl.store(to + VALUE_SIZE + 1, row_sum, live)
            pair = end_pair


@triton.jit(do_not_specialize=range(4, 11), do_not_specialize_on_alignment=["sinks"])
def attention_combine_kernel(
    partials, out, lse, sinks,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64, sinks_step: tl.int64,
    heads: tl.int32, queries: tl.int32, chunks: tl.int32,
    VALUE_START: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The split-KV combine of the states that `attention_kernel` stored, with a CTA per row."""
    UNROLL: tl.constexpr = 4
    row = tl.program_id(0) + tl.zeros([1], tl.int64)
    pdl_wait(PDL)
    acc, row_max, row_sum = softmax.empty(1, VALUE_WIDTH)
    for first in range(0, chunks, UNROLL):
        for step in tl.static_range(UNROLL):
            chunk = first + step + tl.zeros([1], tl.int32)
            partial, exists = partials + (row * chunks + chunk) * (VALUE_SIZE + 4), chunk < chunks
            acc, row_max, row_sum = softmax.combine(
                acc,
                row_max,
                row_sum,
                _load_rows(partial, exists, 1, VALUE_SIZE, VALUE_WIDTH),
                tl.load(partial + VALUE_SIZE, exists, float("-inf")),
                tl.load(partial + VALUE_SIZE + 1, exists, 0.0),
            )
    matrix = row // queries
    out += matrix // heads * out_batch + matrix % heads * out_head + row % queries * out_row
    sink_index, state = matrix % heads * sinks_step, (acc, row_max, row_sum)
    _store(out + VALUE_START, lse, sinks, row, sink_index, row >= 0, state, VALUE_SIZE)
