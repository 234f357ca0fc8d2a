"""The mma.sync kernel with a `cp.async` pipeline, which serves every product from sm_80 on."""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, is_transposed, packed
from pmpp.gemm.product import Product, View
from pmpp.gemm.split_k import in_slices, max_splits, slice_length

#: The rows of tiles in a raster group. More reuse `b` better in L2, but leave more of `a` to keep.
RASTER_GROUP = 8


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


def operand(view: View, rows: int, transposed: bool) -> tuple[int, ...]:
    """The fields of an `Operand` in mainloop.cuh."""
    pitch = view.column if transposed else view.row
    return (rows, transposed, pitch, view.inner, view.component, view.outer)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    slice_k = slice_length(product, tiling.splits)

    def launch(product: Product, slices: int) -> Step:
        settings = {
            **product.settings((tiling.side, tiling.side), RASTER_GROUP),
            "a": operand(product.a, product.m, is_transposed(product.a, product.k)),
            "b": operand(product.b, product.n, is_transposed(product.b, product.k)),
            "k": product.k,
            "slice_k": slice_k,
            "slices": slices,
        }
        buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
        return Step(f"gemm_sm80_multistage_{product.format}_{tiling.side}", buffers, settings)

    return in_slices(product, slice_k, scratch, launch)


FAMILY = Family(Tiling, candidates, cost, steps, arrange)
