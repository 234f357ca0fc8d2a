"""How TMA sees a matrix, and how an operand's tiles travel to shared memory."""

from pmpp.core.geometry import VECTOR_BYTES
from pmpp.core.plan import Settings
from pmpp.gemm.packing import is_transposed
from pmpp.gemm.product import Product, View
from pmpp.gemm.sm90.general.tiling import SLAB_BYTES


def tensor_map(
    view: View,
    product: Product,
    rows: int,
    columns: int,
    box: tuple[int, int, int],
    chunked: bool = False,
) -> tuple[int, ...]:
    """A `TensorLayout` in launch.cu: columns, rows, planes or chunks of columns, and the batch."""
    chunks, chunk_stride = (3 if view.plane else 1), view.plane
    if chunked:
        columns, chunks, chunk_stride = box[0], columns // box[0], box[0] * view.itemsize
    inner, outer = view.stored(product.batch)
    if view.boundary:
        columns += (view.misalignment + (inner - 1) * view.inner) // view.itemsize
        inner, view = 1, view._replace(inner=0)
    strides = (
        stride or VECTOR_BYTES for stride in (view.row, chunk_stride, view.inner, view.outer)
    )
    return (view.itemsize, columns, rows, chunks, inner, outer, *strides, *box)


def skew(view: View) -> tuple[int, int, int]:
    """A `Skew` in params.cuh."""
    if not view.boundary:
        return (0, 0, 0)
    size = view.itemsize
    return (view.misalignment // size, view.inner // size, view.boundary // size - 1)


def stage_bytes(view: View, loaded: int, depth: int) -> int:
    """An operand's part of a stage, for tiles of `loaded` rows."""
    row_bytes = depth * view.itemsize + (VECTOR_BYTES if view.boundary else 0)
    return loaded * row_bytes * (3 if view.plane else 1)


def feed(
    view: View, product: Product, rows: int, loaded: int, depth: int, panel: int, sharers: int
) -> Settings:
    """A `Feed` in params.cuh and its tensor map, for tiles of `loaded` of the operand's `rows`."""
    transposed = not view.boundary and is_transposed(view, product.k)
    if transposed:
        matrix, extents = view.transposed(), (product.k, rows)
        width, lines, chunks = panel, depth, loaded // panel
    else:
        matrix, extents = view, (rows, product.k)
        width, lines = SLAB_BYTES // view.itemsize, loaded
        chunks = 3 if view.plane else depth // width
    total = stage_bytes(view, loaded, depth)
    chunk_bytes = total // chunks

    # Issuing a copy takes as long as a small tile's product, so one copy takes all the chunks it
    # can. A map that counts chunks cannot clip the last one, so they must divide the extent.
    whole = chunks > 1 and chunks % sharers == 0
    chunked = whole and not view.plane and extents[1] % width == 0
    if chunked or (whole and view.plane):
        box, boxes = (width, lines, chunks // sharers), 1
        next_share = (total // sharers, 0, 0, chunks // sharers)
    else:
        box, boxes = (chunk_bytes // lines // view.itemsize, lines // sharers, 1), chunks
        next_share = (chunk_bytes // sharers, 0, lines // sharers, 0)
    return {
        "map": tensor_map(matrix, product, *extents, box, chunked),
        "transposed": transposed,
        "bytes": total,
        "chunk_shift": width.bit_length() - 1 if chunked else 0,
        "boxes": boxes,
        "sharers": sharers,
        "next_box": (chunk_bytes, 0, 0, 1) if view.plane else (chunk_bytes, width, 0, 0),
        "next_share": next_share,
        "inner": view.inner != 0 and not view.boundary,
        "outer": view.outer != 0,
    }
