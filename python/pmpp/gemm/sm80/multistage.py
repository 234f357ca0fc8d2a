"""The mma.sync kernel with a `cp.async` pipeline, which serves every product from sm_80 on."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import RESULTS, Buffer, Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, is_transposed, packed
from pmpp.gemm.product import MAX_EXTENT, Product, View
from pmpp.gemm.split_k import in_slices, max_splits, slice_length

#: The rows of tiles in a raster group. More reuse `b` better in L2, but leave more of `a` to keep.
RASTER_GROUP = 8


class Divides(enum.IntEnum):
    """What the offsets of a grouped product divide."""

    NOTHING = 0
    ROWS = 1
    K = 2


class Tiling(NamedTuple):
    #: The side of a square tile.
    side: int
    splits: int = 1


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """This kernel has no TF32, so fp32 keeps its full accuracy."""
    return packed(product._replace(tf32=False), scratch, by_tma=False)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    yield Tiling(64)
    if product.format != "bf16x3":
        yield Tiling(128)
    splits = min(card.num_sms // product.tiles((64, 64)), max_splits(product))
    if splits > 1:
        yield Tiling(64, splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """The elements that the busiest SM loads."""
    slice_k = min(slice_length(product, tiling.splits), product.k)
    ctas = product.tiles((tiling.side, tiling.side)) * ceil_div(product.k, slice_k)
    return ceil_div(ctas, card.num_sms) * 2 * tiling.side * slice_k


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    slice_k = slice_length(product, tiling.splits)
    transposed = [is_transposed(view, product.k) for view in (product.a, product.b, product.b)]
    return in_slices(
        product,
        slice_k,
        scratch,
        lambda each, slices: launch(each, tiling.side, transposed, slice_k, slices),
    )


def launch(
    product: Product,
    side: int,
    transposed: Sequence[bool],
    slice_k: int,
    slices: int = 1,
    divides: Divides = Divides.NOTHING,
) -> Step:
    """`transposed` says which of `a`, `b` and `up` the kernel reads across K."""
    tiled, groups, out = product, product.groups, product.out.buffer
    if divides is Divides.ROWS:  # The rows after the last group start a tile of their own too.
        tiles_m = min((product.m + groups * (side - 1)) // side, product.m) + 1
        tiled = product._replace(m=tiles_m * side, batch=(1, 1))
    if max(tiled.m, tiled.n, tiled.tiles((side, side))) > MAX_EXTENT:
        raise Unsupported(f"a result of {product.m} by {product.n} has too many tiles")
    views = product.a, product.b, product.up or product.b
    units = 2 if product.tf32 else 1  # The kernel counts K in elements of 16 bits.
    settings = {
        **tiled.settings((side, side), RASTER_GROUP),
        "a": _operand(views[0], product.m, transposed[0]),
        "b": _operand(views[1], product.n, transposed[1]),
        "up": _operand(views[2], product.n, transposed[2]),
        "k": product.k * units,
        "slice_k": slice_k * units,
        "slices": slices,
        "chunk": product.chunk * units,
        "gated": product.up is not None,
        "stores_aux": product.stores_aux,
        "divides": divides,
        "offsets_stride": (product.offsets_stride or 0) // 4,
        "groups": groups,
        "limit": product.k if divides is Divides.K else product.m,
    }
    buffers = [*(view.buffer for view in views), Buffer("offsets") if divides else out]
    buffers += [out._replace(name=x) if product.stores_aux else out for x in RESULTS[1:3]]
    kernel = f"gemm_sm80_multistage_{product.format}_{side}"
    return Step(kernel, [*buffers, *product.epilogue_buffers()], settings)


def _operand(view: View, rows: int, transposed: bool) -> tuple[int, ...]:
    """The fields of an `Operand` in mainloop.cuh."""
    pitch = view.column if transposed else view.row
    return (rows, transposed, pitch, view.inner, view.component, view.outer)


FAMILY = Family(Tiling, candidates, cost, steps, arrange)
