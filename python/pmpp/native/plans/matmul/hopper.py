"""Launches of the Hopper kernel: its shared memory, tensor maps and schedule."""

from enum import IntEnum
from typing import NamedTuple

from pmpp.native.plan import Settings, Step
from pmpp.native.plans.matmul.operands import is_transposed
from pmpp.native.plans.matmul.product import Product, View
from pmpp.problems.card import Card
from pmpp.problems.geometry import VECTOR_BYTES, ceil_div, round_up

SLAB_BYTES = 128
MAX_STAGES = 32
BARRIER_BYTES = 16 * MAX_STAGES
#: A consumer with more sums than this has no registers for the general epilogue.
MAX_FREE_SUMS = 128 * 128
KNOBS: dict = {}


class Store(IntEnum):
    """As in params.cuh."""

    TMA = 0
    STAGED = 1
    DIRECT = 2


class Tiling(NamedTuple):
    """A compiled kernel, and how blocks of it are put to work."""

    #: One consumer's share of a tile, and how much of K a stage holds.
    rows: int
    width: int
    depth: int
    consumers: int = 1
    #: Whether two consumers take turns at tiles; otherwise each takes half of a taller one.
    alternate: bool = False
    #: Blocks down and across. Those in one column share `b`, and those in one row `a`.
    cluster: tuple[int, int] = (1, 1)
    splits: int = 1

    @property
    def height(self) -> int:
        return self.rows if self.alternate else self.rows * self.consumers

    @property
    def panel(self) -> int:
        return next(panel for panel in (64, 32, 16) if self.width % panel == 0)


def step(product: Product, form: str, tiling: Tiling, split_depth: int, card: Card) -> Step:
    down, across = tiling.cluster
    tile = (tiling.height * down, tiling.width * across)
    items = ceil_div(product.m, tile[0]) * ceil_div(product.n, tile[1]) * product.count
    clusters = min(items, card.multiprocessors // (down * across))
    k_steps = ceil_div(split_depth or product.k, tiling.depth)
    store = _store(product)

    # Rows past M are not loaded. The tensor cores read whatever lies there, into unused sums.
    a_rows = tiling.height
    if not is_transposed(product.a, product.k):
        a_rows = min(a_rows, round_up(product.m, 8 * across))
    slabs = 3 if form == "split" else tiling.depth * product.a.itemsize // SLAB_BYTES
    stage_bytes = slabs * (a_rows + tiling.width) * SLAB_BYTES

    # Stages come first; staging gets a second buffer only from what they leave.
    panels = 0 if store == Store.DIRECT else 4 * tiling.consumers * 16 * 2 * tiling.panel
    overrun = max(0, tiling.height - a_rows - slabs * tiling.width) * SLAB_BYTES
    room = KNOBS.get("smem", card.shared_memory) - BARRIER_BYTES
    early_bias, early_residual = early_reads(product, tiling)
    buffers = tiling.rows * tiling.width // (64 * tiling.panel) if early_residual else KNOBS.get("buffers", 1)
    needed = k_steps * ceil_div(items, clusters)
    stages = (room - max(buffers * panels, overrun)) // stage_bytes
    stages = max(2, min(stages, needed, MAX_STAGES))
    if stages * stage_bytes + 2 * panels <= room:
        buffers = max(buffers, 2)
    barrier_offset = stages * stage_bytes + max(buffers * panels, overrun)

    prefetch = min(KNOBS.get("prefetch", 0), k_steps)
    settings = {
        **product.settings(tile, KNOBS.get("band", 2048) // tile[0] or 1),
        **_feed("a", product.a, product, product.m, a_rows, 64, across),
        **_feed("b", product.b, product, product.n, tiling.width, tiling.panel, down),
        "a_offset": 0,
        "b_offset": slabs * a_rows * SLAB_BYTES,
        "a_prefetch": prefetch,
        "b_prefetch": prefetch,
        "a_read_once": 0,
        "b_read_once": KNOBS.get("eb", 0),
        "early_bias": early_bias,
        "early_residual": early_residual,
        "out_map": _tensor_map(product.out, product, product.m, product.n, (tiling.panel, 16))
        if store == Store.TMA
        else (),
        "blocks": clusters * down * across,
        "cluster_rows": down,
        "cluster_size": down * across,
        "tile_rows": tiling.height,
        "consumers": tiling.consumers,
        "alternate": tiling.alternate,
        "k_steps": k_steps,
        "split_depth": split_depth,
        "stages": stages,
        "stage_bytes": stage_bytes,
        "staging_offset": stages * stage_bytes,
        "staging_buffers": buffers,
        "barrier_offset": barrier_offset,
        "shared_bytes": barrier_offset + BARRIER_BYTES,
        "store": store,
        "plain": not product.fused and store != Store.DIRECT,
    }
    return Step(
        f"matmul_hopper_{form}_{tiling.rows}x{tiling.width}x{tiling.depth}",
        [product.a.buffer, product.b.buffer, *product.epilogue_buffers()],
        settings,
    )


def early_reads(product: Product, tiling: Tiling) -> tuple[bool, bool]:
    """Whether the bias, and the residual, are fetched before a tile's product begins."""
    bias, residual = product.bias, product.residual
    if tiling.panel != 64 or product.out.itemsize != 2:
        return False, False
    return (
        bias is not None and bias.itemsize == 2 and bias.row == 0 and bias.is_paired(product.n),
        residual is not None
        and residual.itemsize == 2
        and residual.has_aligned_rows(product.n, VECTOR_BYTES)
        and tiling.rows * tiling.width <= MAX_FREE_SUMS,
    )


def can_finish(product: Product, tiling: Tiling) -> bool:
    """Whether the kernel has the registers for this product's epilogue."""
    if tiling.rows * tiling.width <= MAX_FREE_SUMS:
        return True
    if product.out.itemsize != 2 or product.residual is not None:
        return False
    if not product.fused:
        return True
    return tiling.panel == 64 and (product.bias is None or early_reads(product, tiling)[0])


def _store(product: Product) -> Store:
    out = product.out
    if out.itemsize == 4 :
        return Store.DIRECT
    # TMA would write all of a row's last 16 bytes.
    whole_vectors = product.n * out.itemsize % VECTOR_BYTES == 0
    aligned = whole_vectors and out.has_aligned_rows(product.n, VECTOR_BYTES)
    return Store.TMA if aligned else Store.STAGED


def _feed(
    name: str, view: View, product: Product, rows: int, loaded: int, panel: int, sharers: int
) -> Settings:
    """A `Feed` in params.cuh and its tensor map, for tiles of `loaded` of the operand's rows."""
    transposed, depth = is_transposed(view, product.k), SLAB_BYTES // view.itemsize
    if transposed:
        layout = _tensor_map(view.transposed(), product, product.k, rows, (panel, depth // sharers))
    else:
        layout = _tensor_map(view, product, rows, product.k, (depth, loaded // sharers))
    fields: Settings = {
        "map": layout,
        "transposed": transposed,
        "slab_bytes": loaded * SLAB_BYTES,
        "boxes": loaded // panel if transposed else 1,
        "panel": panel,
        "sharers": sharers,
        "inner": view.inner != 0,
        "outer": view.outer != 0,
    }
    return {f"{name}_{field}": value for field, value in fields.items()}


def _tensor_map(
    view: View, product: Product, rows: int, columns: int, box: tuple[int, int]
) -> tuple[int, ...]:
    """A `TensorLayout` in launch.cu. Planes interleave with the outer batch dimension."""
    inner, outer = product.batch[0] if view.inner else 1, product.batch[1] if view.outer else 1
    sizes = (columns, rows, inner, 3 * outer if view.plane else outer)
    strides = (view.row, view.inner, view.plane or view.outer)
    return (view.itemsize, *sizes, *(stride or VECTOR_BYTES for stride in strides), *box)
