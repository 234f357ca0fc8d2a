"""Attention's gradients, with the same bits on every run.

One kernel gives dK and dV, another dQ and a third the mask's gradient, so that each sum is made in
one CTA's registers. Each recomputes its tiles of P and dS from the queries' records.

Tiles that need no masking run in a loop of their own. The others have their NaNs and infinities
replaced by zeros, since a masked entry of P or dS is zero but would still be multiplied by them.

A tensor is a pointer and four strides. But for a mask's, the first three count `VECTOR` elements,
and with more than one of those, rows are dense. A *span* is the rows that a CTA walks: their begin
and end, and the begin and length of the part that needs no masking.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.attention.backward_records import load_records, load_summaries
from pmpp.triton_ops.attention.kernels import dot
from pmpp.triton_ops.attention.masks import LOG2_E
from pmpp.triton_ops.matmul.tiles import device_function, pdl_wait

#: The summaries that a CTA loads at once.
_SCANNED = tl.constexpr(256)


@device_function
def _rows(x, batch, head, rows, count, SIZE: tl.constexpr, VECTOR: tl.constexpr):
    """The addresses of `rows`, and which of them exist."""
    columns = tl.arange(0, max(triton.next_power_of_2(SIZE), 16))[None, :]
    first = x[0] + (batch * x[1] + head * x[2] + rows * x[3])[:, None] * VECTOR
    exists = (rows < count)[:, None] & (columns < SIZE)
    return first + (columns if VECTOR > 1 else columns * x[4]), exists


@device_function
def _load(x, batch, head, rows, count, SIZE: tl.constexpr, VECTOR: tl.constexpr):
    return tl.load(*_rows(x, batch, head, rows, count, SIZE, VECTOR), 0.0)


@device_function
def _store(x, batch, head, rows, count, values, SIZE: tl.constexpr, VECTOR: tl.constexpr):
    addresses, exists = _rows(x, batch, head, rows, count, SIZE, VECTOR)
    tl.store(addresses, values, exists)


@device_function
def _entries(mask, batch, head, query, key):
    return mask[0] + batch * mask[1] + head * mask[2] + query * mask[3] + key * mask[4]


@device_function
def _finite(x):
    return tl.where(tl.abs(x) < float("inf"), x, tl.zeros_like(x))


@device_function
def _differentiate(
    s, dp, record, has_entries, mask, batch, head, query, key, scale, softcap,
    IS_MASKED: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    """P, and the gradients of the scores after and before the soft cap.

    `record`, `query` and `key` broadcast to the tile, which may be transposed.
    """
    lse, delta, low, high, threshold, is_absorbed = record
    slope = 1.0
    if HAS_SOFTCAP:
        s = 1 - 2 / (tl.exp2(s * (2 * LOG2_E * scale / softcap)) + 1)
        slope, scale = 1 - s * s, softcap
    if IS_MASKED:
        s *= scale
        is_visible = (key >= low) & (key < high)
        if mask[0] is not None:  # noqa: SIM102  (Only this condition is known when compiling.)
            if has_entries:
                entries = _entries(mask, batch, head, query, key)
                if mask[0].dtype.element_ty == tl.int1:
                    is_visible = tl.load(entries, is_visible, False)
                else:
                    bias = tl.load(entries, is_visible, float("-inf")).to(tl.float32)
                    is_visible, s = ~(bias <= threshold), tl.where(is_absorbed, 0.0, s + bias)
        p = tl.exp2(tl.where(is_visible, s * LOG2_E - lse, float("-inf")))
        ds = tl.where(is_visible, p * (dp - delta), 0.0)
        return p, ds, tl.where(is_visible, ds * slope, 0.0) if HAS_SOFTCAP else ds
    else:
        p = tl.exp2(tl.fma(s, scale * LOG2_E, -lse))
        ds = p * (dp - delta)
        return p, ds, ds * slope


@device_function
def _length(span, IS_MASKED: tl.constexpr):
    return span[1] - span[0] - span[3] if IS_MASKED else span[3]


@device_function
def _start(span, step, IS_MASKED: tl.constexpr):
    """The row that lies `step` rows into the masked or the unmasked part of a span."""
    masked = span[0] + step + tl.where(span[0] + step >= span[2], span[3], 0)
    return masked if IS_MASKED else span[2] + step


@device_function
def _seen_by(summaries, matrix, tiles, low, high, TILE: tl.constexpr):
    """The span of the queries that see the keys from `low` to `high`."""
    begin, plain_begin, end, plain_end, plain = tiles, tiles, 0, 0, 0
    for start in range(0, tiles, _SCANNED):
        tile = tl.minimum(start + tl.arange(0, _SCANNED), tiles)
        found = load_summaries(summaries, matrix, tl.minimum(tile, tiles - 1), tiles)
        sees_any = (tile < tiles) & (found[0] < high) & (found[1] > low)
        sees_all = (tile < tiles) & (found[2] <= low) & (found[3] >= high)
        begin = tl.minimum(begin, tl.min(tl.where(sees_any, tile, tiles)))
        plain_begin = tl.minimum(plain_begin, tl.min(tl.where(sees_all, tile, tiles)))
        end = tl.maximum(end, tl.max(tl.where(sees_any, tile + 1, 0)))
        plain_end = tl.maximum(plain_end, tl.max(tl.where(sees_all, tile + 1, 0)))
        plain += tl.sum(sees_all.to(tl.int32))
    plain = tl.where(plain == plain_end - plain_begin, plain, 0)  # They must be one run.
    return begin * TILE, end * TILE, plain_begin * TILE, plain * TILE


@device_function
def _of_keys(
    q, grad, k, v, mask, records, summaries, dk, dv, scale, softcap, sizes, batch, key_head, block,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILE: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Keeps a block of keys, and walks the queries of their group. Its scores are transposed."""
    heads, queries, keys, group = sizes
    tiles, key = tl.cdiv(queries, TILE), block * BLOCK_N + tl.arange(0, BLOCK_N)
    k_tile = _load(k, batch, key_head, key, keys, KEY_SIZE, VECTOR)
    v_tile = _load(v, batch, key_head, key, keys, VALUE_SIZE, VECTOR)
    dk_sum, dv_sum = tl.zeros(k_tile.shape, tl.float32), tl.zeros(v_tile.shape, tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        matrix = batch.to(tl.int64) * heads + head
        span = _seen_by(summaries, matrix, tiles, block * BLOCK_N, (block + 1) * BLOCK_N, TILE)
        for IS_MASKED in tl.static_range(2):
            for step in range(0, _length(span, IS_MASKED), BLOCK_M):
                start = tl.multiple_of(_start(span, step, IS_MASKED), BLOCK_M)
                query = start + tl.arange(0, BLOCK_M)
                q_tile = _load(q, batch, head, query, queries, KEY_SIZE, VECTOR)
                do = _load(grad, batch, head, query, queries, VALUE_SIZE, VECTOR)
                if IS_MASKED:
                    q_tile, do = _finite(q_tile), _finite(do)
                p, _, ds = _differentiate(
                    dot(k_tile, q_tile.T, None), dot(v_tile, do.T, None),
                    load_records(records, matrix, query[None, :], tiles, TILE),
                    load_summaries(summaries, matrix, start // TILE, tiles)[4],
                    mask, batch, head, query[None, :], key[:, None], scale, softcap,
                    IS_MASKED, HAS_SOFTCAP,
                )  # fmt: skip
                dv_sum = dot(p.to(do.dtype), do, dv_sum)
                dk_sum = dot(ds.to(do.dtype), q_tile, dk_sum)
    _store(dk, batch, key_head, key, keys, dk_sum * scale, KEY_SIZE, VECTOR)
    _store(dv, batch, key_head, key, keys, dv_sum, VALUE_SIZE, VECTOR)


@device_function
def _of_queries(
    q, grad, k, v, mask, records, summaries, dq, scale, softcap, sizes, batch, head, block,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILE: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Keeps a block of queries, and walks their keys."""
    heads, queries, keys, group = sizes
    tiles, query = tl.cdiv(queries, TILE), block * BLOCK_M + tl.arange(0, BLOCK_M)
    matrix = batch.to(tl.int64) * heads + head
    q_tile = _load(q, batch, head, query, queries, KEY_SIZE, VECTOR)
    do = _load(grad, batch, head, query, queries, VALUE_SIZE, VECTOR)
    record = load_records(records, matrix, query[:, None], tiles, TILE)
    low, high, all_low, all_high, has_entries = load_summaries(
        summaries, matrix, block * BLOCK_M // TILE, tiles
    )
    begin = tl.minimum(low, high)
    plain_begin = begin + tl.cdiv(tl.minimum(all_low, high) - begin, BLOCK_N) * BLOCK_N
    span = begin, high, plain_begin, tl.maximum(all_high - plain_begin, 0) // BLOCK_N * BLOCK_N
    dq_sum = tl.zeros(q_tile.shape, tl.float32)
    for IS_MASKED in tl.static_range(2):
        for step in range(0, _length(span, IS_MASKED), BLOCK_N):
            key = _start(span, step, IS_MASKED) + tl.arange(0, BLOCK_N)
            k_tile = _load(k, batch, head // group, key, keys, KEY_SIZE, VECTOR)
            v_tile = _load(v, batch, head // group, key, keys, VALUE_SIZE, VECTOR)
            if IS_MASKED:
                k_tile = _finite(k_tile)
            ds = _differentiate(
                dot(q_tile, k_tile.T, None), dot(do, v_tile.T, None), record, has_entries,
                mask, batch, head, query[:, None], key[None, :], scale, softcap,
                IS_MASKED, HAS_SOFTCAP,
            )[2]  # fmt: skip
            dq_sum = dot(ds.to(do.dtype), k_tile, dq_sum)
    _store(dq, batch, head, query, queries, dq_sum * scale, KEY_SIZE, VECTOR)


@device_function
def _of_mask(
    q, grad, k, v, mask, records, summaries, out, scale, softcap, sizes, own_batch, own_head, block,
    key_block, own_rows, repeats,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILE: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Keeps a tile of the mask, and walks the batches, heads and queries that share it."""
    heads, queries, keys, group = sizes
    tiles, key = tl.cdiv(queries, TILE), key_block * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(repeats[0] * repeats[1] * repeats[2]):
        batch = own_batch + step // repeats[2] // repeats[1]
        head, start = (
            own_head + step // repeats[2] % repeats[1],
            (block + step % repeats[2]) * BLOCK_M,
        )
        matrix, query = batch.to(tl.int64) * heads + head, start + tl.arange(0, BLOCK_M)
        low, high, _, _, has_entries = load_summaries(summaries, matrix, start // TILE, tiles)
        if (low < (key_block + 1) * BLOCK_N) & (high > key_block * BLOCK_N):
            q_tile = _load(q, batch, head, query, queries, KEY_SIZE, VECTOR)
            s = dot(q_tile, _load(k, batch, head // group, key, keys, KEY_SIZE, VECTOR).T, None)
            do = _load(grad, batch, head, query, queries, VALUE_SIZE, VECTOR)
            dp = dot(do, _load(v, batch, head // group, key, keys, VALUE_SIZE, VECTOR).T, None)
            total += _differentiate(
                s, dp, load_records(records, matrix, query[:, None], tiles, TILE), has_entries,
                mask, batch, head, query[:, None], key[None, :], scale, softcap, True, HAS_SOFTCAP,
            )[1]  # fmt: skip
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    if own_rows == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], total.shape)
    entries = _entries(out, own_batch, own_head, rows, key[None, :])
    tl.store(entries, total, (rows < own_rows) & (key < keys)[None, :])


@triton.jit(do_not_specialize=range(9, 47), do_not_specialize_on_alignment=["mask"])
def attention_backward_kernel(
    q, grad, k, v, mask, records, summaries, first, second, scale: tl.float32, softcap: tl.float32,
    q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, q_column: tl.int64,
    grad_batch: tl.int64, grad_head: tl.int64, grad_row: tl.int64, grad_column: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64, k_column: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64, v_column: tl.int64,
    mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64, mask_column: tl.int64,
    first_batch: tl.int64, first_head: tl.int64, first_row: tl.int64, first_column: tl.int64,
    second_batch: tl.int64, second_head: tl.int64, second_row: tl.int64, second_column: tl.int64,
    batches: tl.int32, heads: tl.int32, queries: tl.int32, keys: tl.int32, group: tl.int32,
    own_batches: tl.int32, own_heads: tl.int32, own_rows: tl.int32,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TILE: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr, OF: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Writes the gradients `OF` the "keys" (dK and dV), the "queries" or the "mask".

    They have `own_batches`, `own_heads` and `own_rows`. A tile of scores has `BLOCK_M` queries and
    `BLOCK_N` keys. A summary covers `TILE` queries, a multiple of `BLOCK_M`.
    """
    inputs = (
        (q, q_batch, q_head, q_row, q_column),
        (grad, grad_batch, grad_head, grad_row, grad_column),
        (k, k_batch, k_head, k_row, k_column),
        (v, v_batch, v_head, v_row, v_column),
        (mask, mask_batch, mask_head, mask_row, mask_column),
        records,
        summaries,
    )
    out = first, first_batch, first_head, first_row, first_column
    sizes, item = (heads, queries, keys, group), tl.program_id(0)
    if OF == "mask":
        key_block, item = item % tl.cdiv(keys, BLOCK_N), item // tl.cdiv(keys, BLOCK_N)
    blocks = tl.cdiv(own_rows, BLOCK_N if OF == "keys" else BLOCK_M)
    block, head, batch = item % blocks, item // blocks % own_heads, item // blocks // own_heads
    pdl_wait(PDL)
    if OF == "keys":
        dv = second, second_batch, second_head, second_row, second_column
        _of_keys(
            *inputs, out, dv, scale, softcap, sizes, batch, head, block,
            KEY_SIZE, VALUE_SIZE, VECTOR, BLOCK_M, BLOCK_N, TILE, HAS_SOFTCAP,
        )  # fmt: skip
    elif OF == "queries":
        _of_queries(  # Late queries see the most keys, so they go first.
            *inputs, out, scale, softcap, sizes, batch, head, blocks - 1 - block,
            KEY_SIZE, VALUE_SIZE, VECTOR, BLOCK_M, BLOCK_N, TILE, HAS_SOFTCAP,
        )  # fmt: skip
    else:
        repeats = batches // own_batches, heads // own_heads, tl.cdiv(queries // own_rows, BLOCK_M)
        _of_mask(
            *inputs, out, scale, softcap, sizes, batch, head, block, key_block, own_rows, repeats,
            KEY_SIZE, VALUE_SIZE, VECTOR, BLOCK_M, BLOCK_N, TILE, HAS_SOFTCAP,
        )  # fmt: skip
