"""Fused attention whose bits depend only on a query and the keys that it sees.

Keys are walked in tiles of `TILE`, counted from the sequence's first key, so padding shifts
nothing, and a hidden key adds an exact zero. Every `CHUNK` keys the running softmax starts afresh,
and the chunks' states are folded in order. So chunks may also run in separate blocks, which
`attention_merge_kernel` then folds to the same bits.

A block's rows are (query, head) pairs: `packed` heads that share their keys, for each query.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.attention import masks, softmax
from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait


@device_function
def _tile(rows, inside, step, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The first `SIZE` columns of `rows`, and zeros for those that are not `inside`."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + columns * step, inside[:, None] & (columns < SIZE), 0.0)


@device_function
def _product(a, b, sums):
    return tl.dot(a, b, sums, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@device_function
def _store(out, totals, row, live, state, SIZE: tl.constexpr):
    result, total = softmax.finish(*state)
    columns = tl.arange(0, result.shape[1])[None, :]
    tl.store(out[:, None] + columns, result, live[:, None] & (columns < SIZE))
    tl.store(totals + row, total, live)


@triton.jit(do_not_specialize=range(8, 36), do_not_specialize_on_alignment=["mask"])
def attention_kernel(
    q, k, v, mask, extents, out, totals, parts, scale: tl.float32,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, q_column: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64, k_column: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64, v_column: tl.int64,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_key: tl.int64,
    mask_rows: tl.int32, heads: tl.int32, queries: tl.int32, keys: tl.int32,
    group: tl.int32, packed: tl.int32, is_causal: tl.int32, chunks: tl.int32,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
    FOLDS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Strides of `q`, `k`, `v` and `out` count `LANES` elements. If that is over 1, rows are dense.

    With `parts`, a block takes one of `chunks` and stores its state there.
    """
    if LANES > 1:
        q_column, k_column, v_column = 1, 1, 1
    chunk, item = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    blocks, packs = tl.cdiv(queries * packed, ROWS), heads // packed
    block, pack = blocks - 1 - item % blocks, item // blocks  # Late queries see the most keys.
    batch, first_head = pack // packs, pack % packs * packed
    pairs = block * ROWS + tl.arange(0, ROWS)
    live = pairs < queries * packed
    pairs = tl.minimum(pairs, queries * packed - 1)
    query, head = pairs // packed, first_head + pairs % packed

    pdl_wait(DEPENDENT)
    q += (batch * q_batch + head * q_head + query * q_row) * LANES
    q_tile = _tile(q, live, q_column, KEY_SIZE, KEY_WIDTH)
    k += (batch * k_batch + first_head // group * k_head) * LANES
    v += (batch * v_batch + first_head // group * v_head) * LANES

    if mask is None:
        origin, lows = 0, tl.zeros([ROWS], tl.int32)
        highs, plain = tl.where(is_causal != 0, tl.minimum(query + 1, keys), keys), True
    else:
        mask += batch * mask_batch + first_head * mask_head
        matrix = tl.where(mask_batch == 0, 0, batch)
        matrix = tl.where(mask_head == 0, matrix, matrix * heads + first_head)
        extents += matrix.to(tl.int64) * masks.WORDS * mask_rows
        lows, highs, plains, floors = masks.stored_extents(extents, query, mask_rows)
        origin, plain = masks.anchor(extents, mask_rows), tl.min(plains) != 0
    # Some row sees keys from `low` to `high`, and all see those from `all_low` to `all_high`.
    high, all_low, all_high = tl.max(highs), tl.max(lows), tl.where(plain, tl.min(highs), 0)
    low = tl.minimum(tl.min(lows), high)

    # Keys before the origin, which only padded queries see, join the first chunk.
    begin = origin + ((low - origin) & -TILE)
    end = tl.where(low < high, high, begin)
    if parts is not None:
        begin = tl.where(chunk == 0, begin, tl.maximum(begin, origin + chunk * CHUNK))
        end = tl.minimum(end, origin + (chunk + 1) * CHUNK)

    scale *= masks.LOG2_E
    sums, peak, weight = softmax.empty(ROWS, VALUE_WIDTH)
    all_sums, all_peak, all_weight = softmax.empty(ROWS, VALUE_WIDTH)
    for start in range(begin, end, TILE):
        at = start + tl.arange(0, TILE)
        is_seen = (at >= low) & (at < high)
        k_tile = _tile(k + at * k_row * LANES, is_seen, k_column, KEY_SIZE, KEY_WIDTH)
        scores = _product(q_tile, k_tile.T, None) * scale
        if FOLDS:  # noqa: SIM102  (Only this condition is known when compiling.)
            if (start > origin) & ((start - origin) % CHUNK == 0):
                all_sums, all_peak, all_weight = softmax.fold(
                    all_sums, all_peak, all_weight, sums, peak, weight
                )
                sums, peak, weight = softmax.empty(ROWS, VALUE_WIDTH)
        # The branch also hides the mask's load from Triton, which would change the order of the
        # next product's sum to suit an 8-bit operand.
        if (start < all_low) | (start + TILE > all_high):
            inside = (at[None, :] >= lows[:, None]) & (at[None, :] < highs[:, None])
            scores = tl.where(inside, scores, float("-inf"))
            if mask is not None:  # noqa: SIM102
                if not plain:
                    entries = mask + query[:, None] * mask_row + at[None, :] * mask_key
                    scores = masks.apply(scores, entries, inside, floors[:, None])
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - softmax.reference(new_peak)[:, None])
        decay = tl.exp2(peak - softmax.reference(new_peak))
        peak, weight = new_peak, tl.fma(weight, decay, softmax.row_sums(weights))
        v_tile = _tile(v + at * v_row * LANES, is_seen, v_column, VALUE_SIZE, VALUE_WIDTH)
        sums = _product(weights.to(v_tile.dtype), v_tile, sums * decay[:, None])

    row = (batch.to(tl.int64) * heads + head) * queries + query
    if parts is None:
        state = softmax.fold(all_sums, all_peak, all_weight, sums, peak, weight)
        out += (batch * out_batch + head * out_head + query * out_row) * LANES
        _store(out, totals, row, live, state, VALUE_SIZE)
    else:
        parts += (row * chunks + chunk) * (VALUE_SIZE + 4)
        columns = tl.arange(0, VALUE_WIDTH)[None, :]
        tl.store(parts[:, None] + columns, sums, live[:, None] & (columns < VALUE_SIZE))
        tl.store(parts + VALUE_SIZE, peak, live)
        tl.store(parts + VALUE_SIZE + 1, weight, live)


@triton.jit(do_not_specialize=range(3, 9))
def attention_merge_kernel(
    parts, out, totals,
    out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    heads: tl.int32, queries: tl.int32, chunks: tl.int32,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Folds the chunks that `attention` stored, with a block for each row."""
    AT_ONCE: tl.constexpr = 4
    row = tl.program_id(0) + tl.zeros([1], tl.int64)
    pdl_wait(DEPENDENT)
    sums, peak, weight = softmax.empty(1, VALUE_WIDTH)
    for first in range(0, chunks, AT_ONCE):
        for step in tl.static_range(AT_ONCE):
            chunk = first + step + tl.zeros([1], tl.int32)
            part, there = parts + (row * chunks + chunk) * (VALUE_SIZE + 4), chunk < chunks
            sums, peak, weight = softmax.fold(
                sums,
                peak,
                weight,
                _tile(part, there, 1, VALUE_SIZE, VALUE_WIDTH),
                tl.load(part + VALUE_SIZE, there, float("-inf")),
                tl.load(part + VALUE_SIZE + 1, there, 0.0),
            )
    matrix = row // queries
    out += matrix // heads * out_batch + matrix % heads * out_head + row % queries * out_row
    _store(out, totals, row, row >= 0, (sums, peak, weight), VALUE_SIZE)
