"""How TMA sees a matrix, and how it brings an operand's tiles to shared memory."""

from pmpp.core.geometry import VECTOR_BYTES
from pmpp.core.plan import Settings
from pmpp.gemm.packing import is_transposed
from pmpp.gemm.product import K_BLOCK_BYTES, Product, View
from pmpp.gemm.sm90.hardware import tensor_layout


def tensor_map(
    view: View,
    product: Product,
    rows: int,
    columns: int,
    box: tuple[int, int, int],
    counts_panels: bool = False,
) -> tuple[int, ...]:
    """A `TensorLayout` whose third dimension counts bf16x3 components, or panels of columns."""
    depth, stride = (3 if view.component else 1), view.component
    if counts_panels:
        columns, depth, stride = box[0], columns // box[0], box[0] * view.itemsize
    if view.boundary:  # A row of the map holds one row of each row class.
        classes = view.stored(product.batch)[0]
        columns += (view.misalignment + (classes - 1) * view.inner) // view.itemsize
        view = view._replace(inner=0)
    return tensor_layout(view, product.batch, (columns, rows, depth), (view.row, stride), box)


def stage_bytes(view: View, loaded: int, stage_k: int) -> int:
    """An operand's part of a stage, for tiles of `loaded` rows."""
    row_bytes = stage_k * view.itemsize + (VECTOR_BYTES if view.boundary else 0)
    return loaded * row_bytes * (3 if view.component else 1)


def tma_load(
    view: View, product: Product, rows: int, loaded: int, stage_k: int, panel: int, sharers: int
) -> Settings:
    """A `TmaLoad` in params.cuh and its tensor map, for tiles of `loaded` of the operand's `rows`.

    A stage holds the operand as panels, each one swizzled row wide. `sharers` CTAs of a cluster
    need the same tile, and each multicasts its share.
    """
    transposed = not view.boundary and is_transposed(view, product.k)
    if transposed:
        matrix, extents = view.transposed(), (product.k, rows)
        width, height, panels = panel, stage_k, loaded // panel
    else:
        matrix, extents = view, (rows, product.k)
        width, height = K_BLOCK_BYTES // view.itemsize, loaded
        panels = 3 if view.component else stage_k // width
    total = stage_bytes(view, loaded, stage_k)
    panel_bytes = total // panels

    # Issuing a copy takes as long as a small tile's product, so one box takes all the panels that
    # it can. A map that counts panels cannot clip the last one, so they must divide the extent.
    divides = panels > 1 and panels % sharers == 0
    counts_panels = divides and not view.component and extents[1] % width == 0
    if counts_panels or (divides and view.component):
        box, boxes = (width, height, panels // sharers), 1
        next_share = (total // sharers, 0, 0, panels // sharers)
    else:
        box, boxes = (panel_bytes // height // view.itemsize, height // sharers, 1), panels
        next_share = (panel_bytes // sharers, 0, height // sharers, 0)
    return {
        "map": tensor_map(matrix, product, *extents, box, counts_panels),
        "transposed": transposed,
        "bytes": total,
        "panel_shift": width.bit_length() - 1 if counts_panels else 0,
        "boxes": boxes,
        "sharers": sharers,
        "next_box": (panel_bytes, 0, 0, 1) if view.component else (panel_bytes, width, 0, 0),
        "next_share": next_share,
        "inner": view.inner != 0 and not view.boundary,
        "outer": view.outer != 0,
    }
