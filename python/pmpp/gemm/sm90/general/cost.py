"""The choice of a Hopper tiling, by a model of its time. No tiling changes a result's bits."""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.packing import Scratch, is_transposed
from pmpp.gemm.product import Product
from pmpp.gemm.sm90.general.launch import Memory, Store, lay_out, store_for
from pmpp.gemm.sm90.general.tiling import SHIFTED, TILINGS, Tiling
from pmpp.gemm.split_k import most_splits, partial
from pmpp.problems.matmul import RADIX

#: A transposed store takes four times the requests, which only a product this deep hides.
MIN_TRANSPOSED_DEPTH = 768
#: The widest tile that has the registers for a second set of sums.
MAX_FOLDING_WIDTH = 192
#: Tensor core work for each 128 bytes of K, and bytes to fetch, beside that of a 16-bit format.
_WORK = {"pieces": (6, 3)}


class Costs(NamedTuple):
    """Nanoseconds, fitted to an H100's timings of the tilings on some 170 shapes."""

    # For one slab of K. These limits overlap, so about the largest counts.
    mma: float = 0.017  # for each sum in the tile
    l2: float = 0.41  # for each row loaded, with the whole card loading
    port: float = 0.73  # for each row through the port to L2 that two SMs share
    latency: float = 960  # over the slabs in flight
    issue: float = 230  # over the slabs in a stage
    # A busy card is at its power limit, so every row loaded, or fetched from L2, slows the clock.
    load_power: float = 0.1
    fetch_power: float = 0.18
    # For each sum in a tile.
    pause: float = 0.1  # when the tensor cores wait for the tile to be written
    deferred_pause: float = 0.042
    transposed: float = 0.022
    fused: float = 0.053
    last: float = 0.052  # nothing overlaps the last tile's epilogue
    # For the launch.
    first_stage: float = 1.6  # for each row of each slab in it
    dram: float = 0.0003  # for each byte
    cluster: float = 180
    split: float = 1500
    partial: float = 0.0035  # for each partial sum
    # Factors.
    narrow: float = 1.3  # a row-major `b` in panels of half a cache line or less
    idle: float = 0.65  # an idle SM in the last wave lends its power to the others
    merged_across: float = 0.72  # a tall column of small clusters merges its loads of `b`
    drift_from_dram: float = 1.03  # blocks that wait for DRAM fall out of step, and merge less
    dram_unclustered: float = 1.013
    dram_writes_in_step: float = 0.98  # square clusters, where most of the bytes are written
    dram_short_staging: float = 1.21  # stores wait for a buffer


COSTS = Costs()


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    """Every tiling that can compute `product`."""
    store = store_for(product)
    plain = not (product.bias or product.residual or product.a.boundary or product.out.boundary)
    deep = product.k >= MIN_TRANSPOSED_DEPTH and product.m > 128
    for tiling in SHIFTED if product.a.boundary else TILINGS[product.form]:
        takes_spans = tiling.roomy and not (tiling.ping_pong or tiling.transposed)
        if product.k > product.chunk and not takes_spans:
            continue
        if not tiling.roomy and (store == Store.DIRECT or product.residual):
            continue
        if tiling.transposed and not (store == Store.TMA and plain and deep):
            continue
        yield tiling
        few_chunks = product.chunk < product.k <= RADIX * product.chunk
        if few_chunks and product.a.boundary and tiling.width <= MAX_FOLDING_WIDTH:
            yield tiling._replace(folds=True)
        if takes_spans and not product.margin:
            blocks = _slots(tiling, card) // _tiles(product, tiling)
            if (splits := min(blocks, most_splits(product))) > 1:
                yield tiling._replace(splits=splits)


def nanoseconds(product: Product, tiling: Tiling, card: Card) -> float:
    """The time that `tiling` takes on `product`."""
    product, form = product.transposed() if tiling.transposed else product, product.form
    span = min(tiling.span(product), product.k)
    spans = ceil_div(product.k, span)
    tiles, slots = _tiles(product, tiling) * spans, _slots(tiling, card)
    waves, sums = ceil_div(tiles, slots), tiling.height * tiling.width
    slabs = 1 if form == "tf32" else tiling.depth // 64
    # A last span may be short, which evens out over several waves.
    steps = ceil_div(span if waves == 1 else ceil_div(product.k, spans), tiling.depth)
    memory = lay_out(partial(product, spans, Scratch()) if spans > 1 else product, tiling, card)
    slab = _slab(product, form, tiling, memory, slabs, tiles, card)

    addends = (product.bias is not None) + (product.residual is not None)
    epilogue = COSTS.fused * ((product.activation is not None) + addends / 4)
    pause = (COSTS.deferred_pause if tiling.roomy else COSTS.pause) + epilogue
    between_tiles = (0 if tiling.ping_pong else pause) + COSTS.transposed * tiling.transposed
    rounds = 1 if waves == 1 else tiles / slots + COSTS.idle * (waves - tiles / slots)
    on_chip = rounds * slab * slabs * steps + (waves - 1) * between_tiles * sums
    partial_sums = product.m * product.n * product.count * spans

    return (
        _overlapped(on_chip, _dram(product, tiling, memory))
        + COSTS.first_stage * (memory.a_rows + tiling.width) * slabs
        + sums * (COSTS.last + epilogue)
        + COSTS.cluster * (tiling.blocks > 1)
        + (COSTS.split + COSTS.partial * partial_sums if spans > 1 else 0)
    )


def _slab(
    product: Product, form: str, tiling: Tiling, memory: Memory, slabs: int, tiles: int, card: Card
) -> float:
    products, planes = _WORK.get(form, (1, 1))
    down, across = tiling.cluster
    narrow = tiling.panel < 64 and is_transposed(product.b, product.k)
    a, b = planes * memory.a_rows, planes * tiling.width * (COSTS.narrow if narrow else 1)
    if tiles <= card.num_sms // 2:
        through_port = a / across + b / down
    elif tiling.blocks > 1:
        through_port = 2 * (a / across + b / down)
        if (tiling.consumers, down, across) == (1, 1, 2) and product.m >= 16 * tiling.height:
            through_port *= COSTS.merged_across
    else:  # Neighbours have one operand in common, and their loads of it are merged.
        through_port = a + b + (a if product.m > tiling.height else b)
        if (product.m + product.n) * product.k * product.a.itemsize > 2 * card.l2_bytes:
            through_port *= COSTS.drift_from_dram
    busy = min(tiles, _slots(tiling, card)) / card.num_sms
    loaded = planes * (memory.a_rows + tiling.width)
    return busy * (COSTS.load_power * loaded + COSTS.fetch_power * through_port) + _overlapped(
        COSTS.mma * products * tiling.height * tiling.width,
        COSTS.l2 * busy * (a + b),
        COSTS.port * through_port,
        COSTS.latency / (slabs * (memory.stages - 1)),
        COSTS.issue / slabs,
    )


def _dram(product: Product, tiling: Tiling, memory: Memory) -> float:
    results = product.m * product.n * (1 + (product.residual is not None))
    elements = product.count * results
    for view, rows in ((product.a, product.m), (product.b, product.n)):
        elements += rows * product.k * (product.count if view.inner or view.outer else 1)
    time = COSTS.dram * product.a.itemsize * elements
    if tiling.blocks == 1:
        time *= COSTS.dram_unclustered
    elif tiling.cluster == (2, 2) and 2 * product.count * results > elements:
        time *= COSTS.dram_writes_in_step
    return time * (COSTS.dram_short_staging if 0 < memory.staging_buffers < tiling.panels else 1)


def _overlapped(*times: float) -> float:
    """A little more than the longest, and more so the closer the others come."""
    return sum(time**8 for time in times) ** (1 / 8)


def _tiles(product: Product, tiling: Tiling) -> int:
    return product.tiles(tiling.cluster_tile) * tiling.blocks


def _slots(tiling: Tiling, card: Card) -> int:
    """Blocks that run at once. Clusters of four leave some SMs of each processing cluster out."""
    if tiling.blocks < 4:
        return card.num_sms
    return max(4, card.num_sms * 10 // 11 // 4 * 4)
