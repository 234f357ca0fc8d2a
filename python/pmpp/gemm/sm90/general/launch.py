"""Launches of the Hopper kernel: its shared memory, epilogue and schedule."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up
from pmpp.core.plan import Buffer, Step
from pmpp.gemm.packing import Scratch, is_transposed
from pmpp.gemm.product import ACTIVATIONS, Product
from pmpp.gemm.sm90.general.feed import feed, skew, stage_bytes, tensor_map
from pmpp.gemm.sm90.general.tiling import SLAB_BYTES, Tiling
from pmpp.gemm.split_k import in_spans

MAX_STAGES = 32
BARRIER_BYTES = 16 * MAX_STAGES
#: Rows in a band of the schedule: a wave of tiles is then about square, and reads the least.
BAND_ROWS = 2048
#: Without clusters, sixteen blocks in a row are neighbours whose loads of one line are merged.
#: A band this low makes their tiles a patch; with several waves, L2 needs it taller.
NEIGHBOUR_ROWS = {True: 4, False: 8}
#: With this much of K in flight, a staging buffer for every panel is worth more than a stage.
DEEP_ENOUGH = 384
#: L2 is asked early for one stage, or for two this small; more holds up the real loads.
SMALL_STAGE_BYTES = 24 << 10


class Store(IntEnum):
    """As in params.cuh."""

    TMA = 0
    TRANSPOSED = 1
    STAGED = 2
    DIRECT = 3


class Memory(NamedTuple):
    """A block's shared memory: stages, then staging buffers, then barriers."""

    #: Rows past M are not loaded. The tensor cores read whatever lies there, into unused sums.
    a_rows: int
    a_bytes: int
    stage_bytes: int
    stages: int
    staging_buffers: int
    barrier_offset: int


def store_for(product: Product) -> Store:
    """The fastest way to finish a tile that suits the product's bias, residual and `out`."""
    out, bias, residual = product.out, product.bias, product.residual
    if out.itemsize == 4 or (bias and bias.row):
        return Store.DIRECT
    if residual and not (residual.itemsize == 2 and residual.has_whole_vectors(product.n)):
        return Store.DIRECT
    if out.boundary or out.has_whole_vectors(product.n):
        return Store.TMA
    return Store.TRANSPOSED if out.transposed().has_whole_vectors(product.m) else Store.STAGED


def _out_map(product: Product, panel: int) -> tuple[int, ...]:
    store, out = store_for(product), product.out
    if store == Store.TRANSPOSED:
        return tensor_map(out.transposed(), product, product.n, product.m, (16, panel, 1))
    return (
        tensor_map(out, product, product.m, product.n, (panel, 16, 1)) if store == Store.TMA else ()
    )


def lay_out(product: Product, tiling: Tiling, card: Card, needed: int = MAX_STAGES) -> Memory:
    """As many stages as fit, up to `needed`; staging gets what they leave."""
    a_rows = tiling.height
    if not product.a.boundary and not is_transposed(product.a, product.k):
        a_rows = min(a_rows, round_up(product.m, 8 * tiling.cluster[1]))
    a_bytes = stage_bytes(product.a, a_rows, tiling.depth)
    b_bytes = stage_bytes(product.b, tiling.width, tiling.depth)
    overrun = max(0, (tiling.height - a_rows) * SLAB_BYTES - b_bytes)

    staged = store_for(product) != Store.DIRECT
    buffer_bytes = 64 * tiling.consumers * tiling.panel * 2 if staged else 0
    room, stage = card.shared_memory - BARRIER_BYTES, a_bytes + b_bytes
    panels = tiling.panels
    deep = (room - panels * buffer_bytes) // stage * tiling.depth >= DEEP_ENOUGH
    reserved = max((panels if deep or product.residual else 1) * buffer_bytes, overrun)
    stages = min((room - reserved) // stage, needed, MAX_STAGES)
    buffers = min(panels, (room - stages * stage) // buffer_bytes) if staged else 0
    end = stages * stage + max(buffers * buffer_bytes, overrun)
    return Memory(a_rows, a_bytes, stage, stages, buffers, end)


def _band(product: Product, tiling: Tiling, one_wave: bool) -> int:
    """Tile rows in a band of the schedule, evened out so that the last band is no sliver."""
    tile_rows, _ = product.grid(tiling.cluster_tile)
    bands = product.m * product.classes / BAND_ROWS
    if tiling.cluster == (1, 1):
        bands = max(bands, tile_rows * product.classes / NEIGHBOUR_ROWS[one_wave])
    return ceil_div(tile_rows, max(1, round(bands)))


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span = tiling.span(product)
    return in_spans(
        product, span, scratch, lambda each, spans: _step(each, tiling, card, span, spans)
    )


def _step(product: Product, tiling: Tiling, card: Card, span: int, spans: int) -> Step:
    product, form = product.transposed() if tiling.transposed else product, product.form
    down, across = tiling.cluster
    tile = tiling.cluster_tile
    items = product.tiles(tile)
    clusters = min(items, card.num_sms // tiling.blocks)
    k_steps = ceil_div(min(product.k, span), tiling.depth)
    last_steps = ceil_div(product.k - (spans - 1) * span, tiling.depth)
    whole = replace(product, batch=(product.batch[0], product.batch[1] // spans))
    memory = lay_out(product, tiling, card, max(2, k_steps * ceil_div(items, clusters)))
    a = feed(product.a, whole, product.m, memory.a_rows, tiling.depth, 64, across)
    b = feed(product.b, whole, product.n, tiling.width, tiling.depth, tiling.panel, down)
    settings = {
        **product.settings(tile, _band(product, tiling, one_wave=items == clusters)),
        **{f"a_{name}": value for name, value in a.items()},
        **{f"b_{name}": value for name, value in b.items()},
        "a_offset": 0,
        "b_offset": memory.a_bytes,
        "a_skew": skew(product.a),
        "out_skew": skew(product.out),
        "out_map": _out_map(product, tiling.panel),
        "store": store_for(product),
        "blocks": clusters * tiling.blocks,
        "cluster_rows": down,
        "cluster_size": tiling.blocks,
        "tile_rows": tiling.height,
        "consumers": tiling.consumers,
        "ping_pong": tiling.ping_pong,
        "k": product.k,
        "k_steps": k_steps,
        "last_steps": last_steps,
        "spans": spans,
        "chunk_steps": product.chunk // tiling.depth if tiling.folds else 0,
        "stages": memory.stages,
        "stage_bytes": memory.stage_bytes,
        "prefetch": min(2 if memory.stage_bytes <= SMALL_STAGE_BYTES else 1, k_steps),
        "staging_buffers": memory.staging_buffers,
        "barrier_offset": memory.barrier_offset,
        "shared_bytes": memory.barrier_offset + BARRIER_BYTES,
        "second": 0,
    }
    buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
    if product.keeps_sums:
        settings.update(activation=0, second=ACTIVATIONS.index(product.activation))
        buffers.append(Buffer("second", product.out.buffer.offset))
    return Step(tiling.kernel(form, shifted=bool(product.a.boundary)), buffers, settings)
