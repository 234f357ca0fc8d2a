"""A launch of the fitted kernel: its `Params`, and the tensor maps that feed it."""

from collections.abc import Iterator

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.core.plan import RESULTS, Buffer, Step
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import ACTIVATIONS, Product, View
from pmpp.gemm.sm90.swap_ab.tiling import (
    PIECE,
    ROUND_TOKENS,
    SLAB_BYTES,
    SLAB_DEPTH,
    STEP,
    Tiling,
)
from pmpp.gemm.sm90.swap_ab.work import Work
from pmpp.gemm.split_k import in_spans, span_of

#: Rows of `a` that go across together: more reuse of `b` in L2 against more of `a` to keep there.
BAND_ROWS = 2048

#: The sizes, strides and box of a tensor map's first three dimensions.
_Map = tuple[tuple[int, int, int], tuple[int, int], tuple[int, int, int]]
#: A `Feed`'s `shift`, `per_row` and `per_slab`.
_Moves = tuple[int, ...]


def steps(work: Work, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    product = work.product
    if tiling.folds:
        return [_step(work.under(tiling.swapped), tiling, card, None)]
    span = span_of(product, tiling.splits, SLAB_DEPTH * tiling.slabs)

    def launch(part: Product, count: int) -> Step:
        seen = work._replace(product=part).under(tiling.swapped)
        return _step(seen, tiling, card, span if count > 1 else None)

    return in_spans(product, span, scratch, launch)


def kernel_name(work: Work, tiling: Tiling) -> str:
    shape = "1x128_folding" if tiling.folds else "1x256" if tiling.stack == 1 else "2x192"
    return f"matmul_fitted_{work.product.form}_{shape}" + ("_grouped" if work.groups else "")


def _step(work: Work, tiling: Tiling, card: Card, span: int | None) -> Step:
    product, out, bias = work.product, work.product.out, work.product.bias
    down = ceil_div(product.m, tiling.tokens * tiling.down)
    across = work.across(tiling)
    if work.groups:
        batch, tiles = (1, 1), min(product.m, down + work.groups - 1) * across
    else:
        batch, tiles = product.batch, down * across * product.count
    depth = ceil_div(product.k, SLAB_DEPTH)
    by_tma = work.writes_by_tma(tiling, card)
    ring_offset = tiling.ring_offset(by_tma)
    stages = tiling.stages(card, ring_offset + tiling.tail_bytes(work.groups))
    clusters = max(tiling.slots(card), 1)
    if tiles <= clusters:  # Shared memory that is not needed is left to the next kernel's start.
        clusters, stages = tiles, min(stages, ceil_div(depth, tiling.slabs) + 1)
    table = ring_offset + stages * tiling.stage_bytes
    # Whether a group has one tile down is known only on the card.
    evicts_first = work.evicts_first(tiling, card) and (down == 1 or work.groups > 0)
    feeds = [*_feeds(work, tiling, evicts_first)]
    settings = {
        "blocks": clusters * tiling.blocks,
        "shared_bytes": table + tiling.tail_bytes(work.groups),
        "consumers": tiling.consumers,
        "producers": len(feeds),
        "stages": stages,
        "stage_bytes": tiling.stage_bytes,
        "ring_offset": ring_offset,
        "readers": 4 * tiling.pieces // tiling.stack * tiling.blocks,
        "down_shift": tiling.down.bit_length() - 1,
        "cluster_shift": tiling.blocks.bit_length() - 1,
        "m": product.m,
        "n": product.n,
        "tokens": tiling.tokens,
        "columns": work.columns(tiling),
        "last_row": max(product.m - tiling.tokens, 0),
        "last_column": _last_column(work, tiling),
        "slabs": tiling.slabs,
        "depth": depth,
        "span": depth if span is None else span // SLAB_DEPTH,
        "down": down,
        "across": across,
        "band": _band(work, tiling, card),
        "batch": batch,
        **{f"feed{index}": feed for index, feed in enumerate(feeds)},
        "ping_pong": tiling.ping_pong,
        "piece": tiling.piece,
        "gated": work.up is not None,
        "is_swiglu": work.is_swiglu,
        "keeps_sums": product.keeps_sums,
        "chunk": product.chunk // SLAB_DEPTH,
        **_operands(work, tiling),
        "activation": ACTIVATIONS.index(product.activation),
        "out": (out.row, out.column, out.inner, out.outer, out.itemsize),
        "staged": work.writes_vectors,
        "swapped": work.is_swapped,
        "bias": (bias.column, bias.inner, bias.outer, bias.itemsize) if bias else (0,) * 4,
        "groups": work.groups,
        "table_offset": table,
        "offsets_stride": work.offsets_stride or 0,
        "a_map": _layout(product.a, product, _tokens(work, tiling)[0]),
        "b_map": _layout(product.b, product, _weights(product.b, work, tiling)[0]),
        "up_map": _layout(work.up, product, _weights(work.up, work, tiling)[0]) if work.up else (),
        "out_map": _result(product, ROUND_TOKENS) if by_tma else (),
        "last_out_map": _result(product, tiling.tokens % ROUND_TOKENS) if by_tma else (),
    }
    views = (product.a, product.b, work.up or out, out, bias or out)
    buffers = [view.buffer for view in views]
    buffers.append(Buffer("offsets") if work.groups else out.buffer)
    buffers += [
        Buffer(name, out.buffer.offset) if product.keeps_sums else out.buffer
        for name in RESULTS[1:3]
    ]
    return Step(kernel_name(work, tiling), buffers, settings)


def _band(work: Work, tiling: Tiling, card: Card) -> int:
    """Tiles that go across together."""
    if work.goes_across:
        return 1
    if work.goes_in_pairs(tiling, card):
        return 2
    return max(BAND_ROWS // (tiling.tokens * tiling.down), 1)


def _last_column(work: Work, tiling: Tiling) -> int:
    """A tile starts on a whole vector of the result, and of weights that run along N."""
    return round_up(max(work.product.n - work.columns(tiling), 0), STEP)


def _operands(work: Work, tiling: Tiling) -> dict[str, int]:
    """A stage holds each matrix's weights and then the tokens.

    Each of these is slabs of all its rows or, if transposed, pieces of all the stage's depth.
    """
    slab = tiling.piece * SLAB_BYTES
    piece = slab * tiling.slabs if work.transposed else slab
    weights = tiling.pieces * slab * tiling.slabs
    return {
        "transposed": 2 if work.has_transposed_tokens else int(work.transposed),
        "piece_bytes": piece if work.up is None else weights // 2,
        "consumer_bytes": piece * tiling.stack // work.matrices,
        "weights_slab_bytes": slab if work.transposed else slab * tiling.pieces // work.matrices,
        "tokens_offset": weights,
        "tokens_slab_bytes": slab if work.has_transposed_tokens else tiling.tokens * SLAB_BYTES,
        "tokens_piece_bytes": piece,
    }


def _along_k(view: View, rows: int, loaded: int, work: Work, tiling: Tiling) -> tuple[_Map, _Moves]:
    """A box takes several slabs only from a map that counts them, which cannot clip the last."""
    k, box = work.product.k, (SLAB_DEPTH, loaded, tiling.slabs)
    if tiling.slabs == 1:
        return ((k, rows, 1), (view.row, 0), box), (0, 0, 1, 0, SLAB_DEPTH, 0, 0)
    return ((SLAB_DEPTH, rows, k // SLAB_DEPTH), (view.row, SLAB_BYTES), box), (0, 0, 1, 0, 0, 0, 1)


def _weights(view: View, work: Work, tiling: Tiling) -> tuple[_Map, _Moves]:
    n, pieces = work.product.n, tiling.pieces // work.matrices
    if work.transposed:
        return _across_k(view, n, pieces, work, tiling)
    return _along_k(view, n, pieces * tiling.piece, work, tiling)


def _tokens(work: Work, tiling: Tiling) -> tuple[_Map, _Moves]:
    a, m = work.product.a, work.product.m
    if work.has_transposed_tokens:
        return _across_k(a, m, tiling.tokens // PIECE, work, tiling)
    return _along_k(a, m, tiling.tokens, work, tiling)


def _across_k(view: View, n: int, pieces: int, work: Work, tiling: Tiling) -> tuple[_Map, _Moves]:
    """For an operand that is contiguous along its `n` rows."""
    k, depth = work.product.k, SLAB_DEPTH * tiling.slabs
    if pieces == 1 or n % PIECE:
        return ((n, k, 1), (view.column, 0), (PIECE, depth, 1)), (0, 1, 0, 0, 0, SLAB_DEPTH, 0)
    counted = (PIECE, k, n // PIECE), (view.column, SLAB_BYTES), (PIECE, depth, pieces)
    return counted, (PIECE.bit_length() - 1, 0, 0, 1, 0, SLAB_DEPTH, 0)


def _layout(view: View, product: Product, found: _Map) -> tuple[int, ...]:
    """A `TensorLayout`."""
    sizes, strides, box = found
    steps = (stride or VECTOR_BYTES for stride in (*strides, view.inner, view.outer))
    return (view.itemsize, *sizes, *view.stored(product.batch), *steps, *box)


def _result(product: Product, rows: int) -> tuple[int, ...]:
    """The `TensorLayout` for a round of the epilogue with that many rows, if it has any."""
    found = (product.n, product.m, 1), (product.out.row, 0), (PIECE, rows, 1)
    return _layout(product.out, product, found) if rows else ()


def _feeds(work: Work, tiling: Tiling, evicts_first: bool) -> Iterator[tuple[int, ...]]:
    """A `Feed` for each box of a stage. A block's rank counts down its cluster, then across."""

    def tail(view: View, sharers: int, step: int) -> tuple[int, ...]:
        ranks = sum(1 << index * step for index in range(sharers))
        return (view.inner != 0, view.outer != 0, ranks, (sharers - 1) * step, step)

    product, offset = work.product, 0
    share = tiling.pieces * tiling.piece * tiling.slabs * SLAB_BYTES // work.matrices
    for index, view in enumerate([product.b, work.up] if work.up else [product.b], start=1):
        (_, _, box), moves = _weights(view, work, tiling)
        size = view.itemsize * box[0] * box[1] * box[2]
        for number in range(share // size):
            place = (index, offset, size, False, number * PIECE)
            yield (*place, *moves, *tail(view, tiling.down, 1), evicts_first)
            offset += size
    _, moves = _tokens(work, tiling)
    size = tiling.stage_bytes - offset
    yield (0, offset, size, True, 0, *moves, *tail(product.a, tiling.across, tiling.down), False)
