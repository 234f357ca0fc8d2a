"""Fused attention whose bits depend only on a query and the keys that it sees.

Keys go in tiles of `BLOCK_N`, counted from the sequence's first key, so padding shifts nothing, and
a masked key adds an exact zero. Every `CHUNK` keys the online softmax starts afresh, and the
chunks' states are combined in order. So chunks may also run in separate CTAs (split-KV), which
`attention_combine_kernel` then combines to the same bits.

A CTA's rows are (query, head) pairs, over `pack_gqa` heads that share their keys (PackGQA).
"""

import triton
import triton.language as tl

from pmpp.triton_ops.attention import masks, softmax
from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait


@device_function
def _load_rows(rows, inside, step, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The first `SIZE` columns of `rows`, and zeros for those that are not `inside`."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + columns * step, inside[:, None] & (columns < SIZE), 0.0)


@device_function
def _dot(a, b, acc):
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@device_function
def _store(out, lse, row, live, state, SIZE: tl.constexpr):
    result, row_lse = softmax.finish(*state)
    columns = tl.arange(0, result.shape[1])[None, :]
    tl.store(out[:, None] + columns, result, live[:, None] & (columns < SIZE))
    tl.store(lse + row, row_lse, live)


@triton.jit(do_not_specialize=range(8, 36), do_not_specialize_on_alignment=["mask"])
def attention_kernel(
    q, k, v, mask, extents, out, lse, partials, scale: tl.float32,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, q_column: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64, k_column: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64, v_column: tl.int64,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_rows: tl.int32, heads: tl.int32, queries: tl.int32, keys: tl.int32,
    group: tl.int32, pack_gqa: tl.int32, is_causal: tl.int32, chunks: tl.int32,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHUNK: tl.constexpr,
    COMBINES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Strides of `q`, `k`, `v` and `out` count `VECTOR` elements. Above 1, rows are dense.

    With `partials`, a CTA takes one of `chunks` and stores its state there.
    """
    if VECTOR > 1:
        q_column, k_column, v_column = 1, 1, 1
    chunk, item = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    blocks, packs = tl.cdiv(queries * pack_gqa, BLOCK_M), heads // pack_gqa
    block, pack = blocks - 1 - item % blocks, item // blocks  # Late queries see the most keys.
    batch, first_head = pack // packs, pack % packs * pack_gqa
    pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)
    live = pairs < queries * pack_gqa
    pairs = tl.minimum(pairs, queries * pack_gqa - 1)
    query, head = pairs // pack_gqa, first_head + pairs % pack_gqa

    pdl_wait(PDL)
    q += (batch * q_batch + head * q_head + query * q_row) * VECTOR
    q_tile = _load_rows(q, live, q_column, KEY_SIZE, KEY_WIDTH)
    k += (batch * k_batch + first_head // group * k_head) * VECTOR
    v += (batch * v_batch + first_head // group * v_head) * VECTOR

    if mask is None:
        origin, begins = 0, tl.zeros([BLOCK_M], tl.int32)
        ends, plain = tl.where(is_causal != 0, tl.minimum(query + 1, keys), keys), True
    else:
        mask += batch * mask_batch + first_head * mask_head
        matrix = tl.where(mask_batch == 0, 0, batch)
        matrix = tl.where(mask_head == 0, matrix, matrix * heads + first_head)
        extents += matrix.to(tl.int64) * masks.WORDS * mask_rows
        begins, ends, plains, floors = masks.stored_extents(extents, query, mask_rows)
        origin, plain = masks.first_key(extents, mask_rows), tl.min(plains) != 0
    # Some row sees keys from `low` to `high`, and all see those from `all_low` to `all_high`.
    high, all_low, all_high = tl.max(ends), tl.max(begins), tl.where(plain, tl.min(ends), 0)
    low = tl.minimum(tl.min(begins), high)

    # Keys before the origin, which only padded queries see, join the first chunk.
    begin = origin + ((low - origin) & -BLOCK_N)
    end = tl.where(low < high, high, begin)
    if partials is not None:
        begin = tl.where(chunk == 0, begin, tl.maximum(begin, origin + chunk * CHUNK))
        end = tl.minimum(end, origin + (chunk + 1) * CHUNK)

    scale *= masks.LOG2_E
    acc, row_max, row_sum = softmax.empty(BLOCK_M, VALUE_WIDTH)
    total_acc, total_max, total_sum = softmax.empty(BLOCK_M, VALUE_WIDTH)
    for start in range(begin, end, BLOCK_N):
        at = start + tl.arange(0, BLOCK_N)
        is_seen = (at >= low) & (at < high)
        k_tile = _load_rows(k + at * k_row * VECTOR, is_seen, k_column, KEY_SIZE, KEY_WIDTH)
        scores = _dot(q_tile, k_tile.T, None) * scale
        if COMBINES:  # noqa: SIM102  (Only this condition is known when compiling.)
            if (start > origin) & ((start - origin) % CHUNK == 0):
                total_acc, total_max, total_sum = softmax.combine(
                    total_acc, total_max, total_sum, acc, row_max, row_sum
                )
                acc, row_max, row_sum = softmax.empty(BLOCK_M, VALUE_WIDTH)
        # The branch also hides the mask's load from Triton, which would change the order of the
        # next product's sum to suit an 8-bit operand.
        if (start < all_low) | (start + BLOCK_N > all_high):
            inside = (at[None, :] >= begins[:, None]) & (at[None, :] < ends[:, None])
            scores = tl.where(inside, scores, float("-inf"))
            if mask is not None:  # noqa: SIM102
                if not plain:
                    entries = mask + query[:, None] * mask_row + at[None, :] * mask_key
                    scores = masks.apply(scores, entries, inside, floors[:, None])
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - softmax.safe_max(new_max)[:, None])
        rescale = tl.exp2(row_max - softmax.safe_max(new_max))
        row_max, row_sum = new_max, tl.fma(row_sum, rescale, softmax.row_sums(p))
        v_tile = _load_rows(v + at * v_row * VECTOR, is_seen, v_column, VALUE_SIZE, VALUE_WIDTH)
        acc = _dot(p.to(v_tile.dtype), v_tile, acc * rescale[:, None])

    row = (batch.to(tl.int64) * heads + head) * queries + query
    if partials is None:
        state = softmax.combine(total_acc, total_max, total_sum, acc, row_max, row_sum)
        out += (batch * out_batch + head * out_head + query * out_row) * VECTOR
        _store(out, lse, row, live, state, VALUE_SIZE)
    else:
        partials += (row * chunks + chunk) * (VALUE_SIZE + 4)
        columns = tl.arange(0, VALUE_WIDTH)[None, :]
        tl.store(partials[:, None] + columns, acc, live[:, None] & (columns < VALUE_SIZE))
        tl.store(partials + VALUE_SIZE, row_max, live)
        tl.store(partials + VALUE_SIZE + 1, row_sum, live)


@triton.jit(do_not_specialize=range(3, 9))
def attention_combine_kernel(
    partials, out, lse,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    heads: tl.int32, queries: tl.int32, chunks: tl.int32,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, PDL: tl.constexpr,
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
    _store(out, lse, row, row >= 0, (acc, row_max, row_sum), VALUE_SIZE)
