"""A launch of the kernel: its shared memory, epilogue and tile scheduler."""

from enum import IntEnum
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up
from pmpp.core.plan import Buffer, Step
from pmpp.gemm.packing import Scratch, is_transposed
from pmpp.gemm.product import ACTIVATIONS, K_BLOCK_BYTES, Product, View
from pmpp.gemm.sm90.general.tiling import Tiling
from pmpp.gemm.sm90.general.tma_load import stage_bytes, tensor_map, tma_load
from pmpp.gemm.split_k import in_slices

MAX_STAGES = 32
BARRIER_BYTES = 16 * MAX_STAGES
#: The rows in a raster group. A wave of tiles is then about square, and reads the least.
RASTER_GROUP_ROWS = 2048
#: Without clusters, L2 merges the requests of sixteen consecutive CTAs. A raster group of this many
#: rows of tiles lets those share both operands: for one wave, and for several.
UNCLUSTERED_RASTER_GROUPS = (4, 8)
#: With this much of K in flight, a staging buffer for every panel is worth more than a stage.
ENOUGH_K_IN_FLIGHT = 384
#: One stage is prefetched into L2, or two that are this small. More delay the real loads.
SMALL_STAGE_BYTES = 24 << 10


class Store(IntEnum):
    """As in params.cuh."""

    TMA = 0
    STAGED = 1
    DIRECT = 2


class Memory(NamedTuple):
    """A CTA's shared memory: stages, then the epilogue's staging buffers, then barriers."""

    #: Rows past M are not loaded. The tensor cores read whatever lies there, into unused results.
    a_rows: int
    a_bytes: int
    stage_bytes: int
    stages: int
    staging_buffers: int
    barrier_offset: int


def store_for(product: Product) -> Store:
    """The fastest way to write a tile that suits the product's bias, residual and `out`."""
    out, bias, residual = product.out, product.bias, product.residual
    if out.itemsize == 4 or (bias and bias.row):
        return Store.DIRECT
    if residual and not (residual.itemsize == 2 and residual.has_whole_vectors(product.n)):
        return Store.DIRECT
    return Store.TMA if out.boundary or out.has_whole_vectors(product.n) else Store.STAGED


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    slice_k = tiling.slice_k(product)
    return in_slices(
        product, slice_k, scratch, lambda each, slices: _step(each, tiling, card, slice_k, slices)
    )


def _step(product: Product, tiling: Tiling, card: Card, slice_k: int, slices: int) -> Step:
    (cluster_m, cluster_n), stage_k, store = tiling.cluster, tiling.stage_k, store_for(product)
    tiles = product.tiles(tiling.cluster_tile)
    clusters = min(tiles, card.num_sms // tiling.cluster_size)
    k_steps = ceil_div(min(product.k, slice_k), stage_k)
    whole = product._replace(batch=(product.batch[0], product.batch[1] // slices))
    memory = _lay_out(product, tiling, card, max(2, k_steps * ceil_div(tiles, clusters)))
    a = tma_load(product.a, whole, product.m, memory.a_rows, stage_k, 64, cluster_n)
    b = tma_load(product.b, whole, product.n, tiling.width, stage_k, tiling.panel, cluster_m)
    out_map = tensor_map(product.out, product, product.m, product.n, (tiling.panel, 16, 1))
    settings = {
        **product.settings(tiling.cluster_tile, _raster_group(product, tiling, tiles > clusters)),
        **{f"a_{name}": value for name, value in a.items()},
        **{f"b_{name}": value for name, value in b.items()},
        "a_offset": 0,
        "b_offset": memory.a_bytes,
        "a_skew": _skew(product.a),
        "out_skew": _skew(product.out),
        "out_map": out_map if store == Store.TMA else (),
        "store": store,
        "blocks": clusters * tiling.cluster_size,
        "cluster_m": cluster_m,
        "cluster_size": tiling.cluster_size,
        "tile_m": tiling.height,
        "consumers": tiling.consumers,
        "ping_pong": tiling.ping_pong,
        "k": product.k,
        "k_steps": k_steps,
        "last_steps": ceil_div(product.k - (slices - 1) * slice_k, stage_k),
        "slices": slices,
        "chunk_steps": product.chunk // stage_k if tiling.reduces_in_cta else 0,
        "stages": memory.stages,
        "stage_bytes": memory.stage_bytes,
        "prefetch": min(2 if memory.stage_bytes <= SMALL_STAGE_BYTES else 1, k_steps),
        "staging_buffers": memory.staging_buffers,
        "barrier_offset": memory.barrier_offset,
        "shared_bytes": memory.barrier_offset + BARRIER_BYTES,
        "second": 0,
    }
    buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
    if product.stores_aux:
        settings.update(activation=0, second=ACTIVATIONS.index(product.activation))
        buffers.append(Buffer("second", product.out.buffer.offset))
    kernel = f"gemm_sm90_general_{product.format}_{tiling.rows}x{tiling.width}x{stage_k}"
    return Step(kernel + "_shifted" * (product.a.boundary > 0), buffers, settings)


def _lay_out(product: Product, tiling: Tiling, card: Card, needed: int) -> Memory:
    """As many stages as fit, up to `needed`. Staging gets what they leave."""
    a_rows = tiling.height
    if not product.a.boundary and not is_transposed(product.a, product.k):
        a_rows = min(a_rows, round_up(product.m, 8 * tiling.cluster[1]))
    a_bytes = stage_bytes(product.a, a_rows, tiling.stage_k)
    b_bytes = stage_bytes(product.b, tiling.width, tiling.stage_k)
    overrun = max(0, (tiling.height - a_rows) * K_BLOCK_BYTES - b_bytes)

    staged = store_for(product) != Store.DIRECT
    buffer_bytes = 64 * tiling.consumers * tiling.panel * 2 if staged else 0
    room, stage = card.shared_memory - BARRIER_BYTES, a_bytes + b_bytes
    panels = tiling.rows // 64 * (tiling.width // tiling.panel)
    is_deep = (room - panels * buffer_bytes) // stage * tiling.stage_k >= ENOUGH_K_IN_FLIGHT
    reserved = max((panels if is_deep or product.residual else 1) * buffer_bytes, overrun)
    stages = min((room - reserved) // stage, needed, MAX_STAGES)
    buffers = min(panels, (room - stages * stage) // buffer_bytes) if staged else 0
    end = stages * stage + max(buffers * buffer_bytes, overrun)
    return Memory(a_rows, a_bytes, stage, stages, buffers, end)


def _raster_group(product: Product, tiling: Tiling, has_several_waves: bool) -> int:
    """The rows of tiles in a raster group, evened out so that the last group is not tiny."""
    tiles_m, _ = product.grid(tiling.cluster_tile)
    groups = product.m * product.row_classes / RASTER_GROUP_ROWS
    if tiling.cluster_size == 1:
        most = UNCLUSTERED_RASTER_GROUPS[has_several_waves]
        groups = max(groups, tiles_m * product.row_classes / most)
    return ceil_div(tiles_m, max(1, round(groups)))


def _skew(view: View) -> tuple[int, int, int]:
    """The fields of a `Skew` in params.cuh."""
    if not view.boundary:
        return (0, 0, 0)
    size = view.itemsize
    return (view.misalignment // size, view.inner // size, view.boundary // size - 1)
