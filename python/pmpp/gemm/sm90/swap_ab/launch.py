"""A launch of the kernel: its `Params`, and the tensor maps that TMA reads and writes."""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up
from pmpp.core.plan import RESULTS, Buffer, Step
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import ACTIVATIONS, K_BLOCK, K_BLOCK_BYTES, Product, View
from pmpp.gemm.sm90.hardware import max_clusters, tensor_layout
from pmpp.gemm.sm90.swap_ab.tiling import ATOM, STEP, SUBTILE_TOKENS, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work
from pmpp.gemm.split_k import in_slices, slice_length

#: The rows of `a` in a raster group. More reuse `b` better in L2, but leave more of `a` to keep.
RASTER_GROUP_ROWS = 2048


class _Map(NamedTuple):
    """The first three dimensions of a tensor map."""

    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int, int]
    #: How a `TmaLoad` moves the box: its `shift`, its step for each row, and that for each k_block.
    steps: tuple[int, ...] = ()


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    if tiling.reduces_in_cta:
        return [_step(Work(product, tiling.swapped), tiling, card, None)]
    slice_k = slice_length(product, tiling.splits, K_BLOCK * tiling.k_blocks)

    def launch(product: Product, slices: int) -> Step:
        return _step(Work(product, tiling.swapped), tiling, card, slice_k if slices > 1 else None)

    return in_slices(product, slice_k, scratch, launch)


def _step(work: Work, tiling: Tiling, card: Card, slice_k: int | None) -> Step:
    product, out, bias = work.product, work.product.out, work.product.bias
    groups, columns, residual = product.groups, work.columns(tiling), product.residual
    clusters_m = ceil_div(product.m, tiling.tokens * tiling.cluster_m)
    clusters_n = work.clusters_n(tiling)
    if groups:
        batch, tiles = (1, 1), min(product.m, clusters_m + groups - 1) * clusters_n
    else:
        batch, tiles = product.batch, clusters_m * clusters_n * product.batch_size
    k_blocks = ceil_div(product.k, K_BLOCK)
    by_tma = work.stores_by_tma(tiling, card)
    pipeline_offset, tail_bytes = tiling.pipeline_offset(by_tma), tiling.tail_bytes(groups)
    stages = tiling.stages(card, pipeline_offset + tail_bytes)
    clusters = max(max_clusters(tiling.cluster_size, card), 1)
    if tiles <= clusters:  # Shared memory that is left free lets the next kernel start by PDL.
        clusters, stages = tiles, min(stages, ceil_div(k_blocks, tiling.k_blocks) + 1)
    table_offset = pipeline_offset + stages * tiling.stage_bytes
    # Only the kernel knows whether a group has a single tile along M.
    evicts_first = (clusters_m == 1 or groups > 0) and work.evicts_first(tiling, card)
    tokens = _map(product.a, product.m, tiling.tokens, work.has_transposed_tokens, work, tiling)
    weights = _map(product.b, product.n, columns, work.has_transposed_weights, work, tiling)
    loads = [*_tma_loads(work, tiling, tokens, weights, evicts_first)]
    settings = {
        "blocks": clusters * tiling.cluster_size,
        "shared_bytes": table_offset + tail_bytes,
        "consumers": tiling.consumers,
        "producers": len(loads),
        "stages": stages,
        "stage_bytes": tiling.stage_bytes,
        "pipeline_offset": pipeline_offset,
        "readers": 4 * (tiling.consumers - tiling.ping_pong) * tiling.cluster_size,
        "cluster_m_shift": tiling.cluster_m.bit_length() - 1,
        "cluster_shift": tiling.cluster_size.bit_length() - 1,
        "m": product.m,
        "n": product.n,
        "tokens": tiling.tokens,
        "columns": columns,
        "last_row": max(product.m - tiling.tokens, 0),
        "last_column": _last_column(product, columns),
        "stage_k_blocks": tiling.k_blocks,
        "k_blocks": k_blocks,
        "slice_k_blocks": k_blocks if slice_k is None else slice_k // K_BLOCK,
        "tiles_m": clusters_m,
        "tiles_n": clusters_n,
        "raster_group": _raster_group(work, tiling, card),
        "batch": batch,
        **{f"load{index}": load for index, load in enumerate(loads)},
        "ping_pong": tiling.ping_pong,
        "atom_weights": tiling.atom_rows,
        "gated": product.up is not None,
        "is_swiglu": work.is_swiglu,
        "stores_aux": product.stores_aux,
        "chunk_k_blocks": product.chunk // K_BLOCK,
        **_stage_layout(work, tiling),
        "activation": ACTIVATIONS.index(product.activation),
        "out": (out.row, out.column, out.inner, out.outer, out.itemsize),
        "staged": work.writes_vectors,
        "swapped": work.is_swapped,
        "bias": (bias.column, bias.inner, bias.outer, bias.itemsize) if bias else (0,) * 4,
        "residual": (residual.row, residual.inner, residual.outer) if residual else (),
        "groups": groups,
        "joined": len(product.joined),
        "table_offset": table_offset,
        "offsets_stride": product.offsets_stride or 0,
        "a_map": _layout(product.a, product, tokens),
        "b_map": _layout(product.b, product, weights),
        "up_map": _layout(product.up, product, weights) if product.up else (),
        "out_map": _out_layout(product, SUBTILE_TOKENS) if by_tma else (),
        "last_out_map": _out_layout(product, tiling.tokens % SUBTILE_TOKENS) if by_tma else (),
    }
    buffers = [view.buffer for view in (product.a, product.b, product.up or out, out, bias or out)]
    buffers.append(Buffer("offsets") if groups else out.buffer)
    buffers += [
        Buffer(name, out.buffer.offset) if product.stores_aux else out.buffer
        for name in RESULTS[1:3]
    ]
    buffers += [residual.buffer] if residual else []
    shape = "1x128_reducing" if tiling.reduces_in_cta else ("1x256", "2x192")[tiling.atoms - 1]
    kernel = f"gemm_sm90_swap_ab_{product.format}_{shape}" + "_grouped" * (groups > 0)
    kernel += "_extended" * work.is_extended
    if product.joined:
        own = (x or each.out for each in product.joined for x in (each.b, each.out, each.bias))
        buffers = [view.buffer for view in (product.a, *own)]
        return Step(f"{kernel}_joined", buffers, settings | _joined_settings(work, tiling))
    return Step(kernel, buffers, settings)


def _last_column(product: Product, columns: int) -> int:
    """A tile starts on a whole vector of the result, and of weights that run along N."""
    return round_up(max(product.n - columns, 0), STEP)


def _joined_settings(work: Work, tiling: Tiling) -> dict[str, tuple[int, ...]]:
    """What `JoinedParams` holds of each product."""
    settings: dict[str, tuple[int, ...]] = {}
    first, columns = 0, work.columns(tiling)
    for index, each in enumerate(work.product.joined):
        bias = (each.bias.column, each.bias.itemsize) if each.bias else (0, 0)
        span = first, each.n, _last_column(each, columns)
        settings[f"product{index}"] = (*span, each.out.row, *bias)
        weights = _map(each.b, each.n, columns, False, work, tiling)
        settings[f"product{index}_map"] = _layout(each.b, each, weights)
        first += round_up(each.n, columns)
    return settings


def _raster_group(work: Work, tiling: Tiling, card: Card) -> int:
    """The rows of cluster tiles that are taken together, column by column."""
    if work.rasters_along_n:
        return 1
    if work.rasters_in_pairs(tiling, card):
        return 2
    return max(RASTER_GROUP_ROWS // (tiling.tokens * tiling.cluster_m), 1)


def _stage_layout(work: Work, tiling: Tiling) -> dict[str, int]:
    """A stage holds each matrix's weights, and then the tokens.

    Each operand is a series of k_blocks of all its rows or, if transposed, a series of atoms that
    each span all the stage's K.
    """
    transposed, k_block = work.has_transposed_weights, tiling.atom_rows * K_BLOCK_BYTES
    atom = k_block * tiling.k_blocks if transposed else k_block
    weights = tiling.tile_atoms * k_block * tiling.k_blocks
    return {
        "transposed": 2 if work.has_transposed_tokens else int(transposed),
        "atom_bytes": weights // 2 if work.product.up else atom,
        "consumer_bytes": atom * tiling.atoms // work.weight_matrices,
        "weights_k_block_bytes": k_block if transposed else work.columns(tiling) * K_BLOCK_BYTES,
        "tokens_offset": weights,
        "tokens_k_block_bytes": k_block
        if work.has_transposed_tokens
        else tiling.tokens * K_BLOCK_BYTES,
        "tokens_panel_bytes": atom,
    }


def _map(view: View, rows: int, loaded: int, transposed: bool, work: Work, tiling: Tiling) -> _Map:
    """The map from which a tile loads `loaded` of an operand's `rows`.

    One box holds several k_blocks or atoms only if the map's third dimension counts them. TMA then
    cannot clip the last one, so they must divide the extent.
    """
    k, count = work.product.k, tiling.k_blocks
    if not transposed:
        box = (K_BLOCK, loaded, count)
        if count == 1:
            return _Map((k, rows, 1), (view.row, 0), box, (0, 0, 1, 0, K_BLOCK, 0, 0))
        sizes = (K_BLOCK, rows, k // K_BLOCK)
        return _Map(sizes, (view.row, K_BLOCK_BYTES), box, (0, 0, 1, 0, 0, 0, 1))
    if loaded == ATOM or rows % ATOM:
        box = (ATOM, K_BLOCK * count, 1)
        return _Map((rows, k, 1), (view.column, 0), box, (0, 1, 0, 0, 0, K_BLOCK, 0))
    box = (ATOM, K_BLOCK * count, loaded // ATOM)
    moves = (ATOM.bit_length() - 1, 0, 0, 1, 0, K_BLOCK, 0)
    return _Map((ATOM, k, rows // ATOM), (view.column, K_BLOCK_BYTES), box, moves)


def _layout(view: View, product: Product, found: _Map) -> tuple[int, ...]:
    return tensor_layout(view, product.batch, found.sizes, found.strides, found.box)


def _out_layout(product: Product, rows: int) -> tuple[int, ...]:
    """The `TensorLayout` for a subtile of the result with that many rows, if it has any."""
    found = _Map((product.n, product.m, 1), (product.out.row, 0), (ATOM, rows, 1))
    return _layout(product.out, product, found) if rows else ()


def _tma_loads(
    work: Work, tiling: Tiling, tokens: _Map, weights: _Map, evicts_first: bool
) -> Iterator[tuple[int, ...]]:
    """A `TmaLoad` for each box of a stage. A CTA's rank in its cluster counts along M first."""

    def multicast(view: View, sharers: int, step: int) -> tuple[int, ...]:
        ranks = sum(1 << index * step for index in range(sharers))
        return (view.inner != 0, view.outer != 0, ranks, (sharers - 1) * step, step)

    product, offset = work.product, 0
    size = 2 * weights.box[0] * weights.box[1] * weights.box[2]
    boxes = work.columns(tiling) * tiling.k_blocks * K_BLOCK_BYTES // size
    shared = (*weights.steps, *multicast(product.b, tiling.cluster_m, 1), evicts_first)
    for matrix in range(1, 1 + work.weight_matrices):  # `up` is laid out as `b` is.
        for box in range(boxes):
            yield (matrix, offset, size, False, box * ATOM, *shared)
            offset += size
    shared = (*tokens.steps, *multicast(product.a, tiling.cluster_n, tiling.cluster_m), False)
    yield (0, offset, tiling.stage_bytes - offset, True, 0, *shared)
