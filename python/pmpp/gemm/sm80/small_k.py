"""The family for K up to 32 that reads operands in place: tall, wide and low-rank products."""

import itertools
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import SHALLOW_WIDTHS
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, needs_packing
from pmpp.gemm.product import Product

MAX_K = 32
#: A swapped tile writes single elements, which pays only where most of its 16 rows would be empty.
MOST_SWAPPED_ROWS = 8
#: A taller tile reads `b` less often, but leaves fewer warps to hide the loads.
HEIGHTS = (16, 32, 64, 128)
#: Warps on each multiprocessor that keep enough loads in flight.
WARPS = 32


class Tiling(NamedTuple):
    """One warp's tile."""

    height: int
    width: int
    #: Whether it covers the transposed product, and so goes along the rows of a wide one.
    swapped: bool = False


def accepts(product: Product, card: Card) -> bool:
    if product.k > MAX_K or product.keeps_sums:
        return False
    return min(product.m, product.n) <= 32 or needs_packing(product, card)


def candidates(product: Product, card: Card) -> list[Tiling]:
    swaps = (False, True) if product.m <= min(product.n, MOST_SWAPPED_ROWS) else (False,)
    return [Tiling(*each) for each in itertools.product(HEIGHTS, SHALLOW_WIDTHS, swaps)]


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """The instructions of one warp, times the turns that warps take."""
    product = product.transposed() if tiling.swapped else product
    runs = ceil_div(min(product.m, tiling.height), 16)
    turns = max(product.tiles((tiling.height, tiling.width)) / (WARPS * card.num_sms), 1)
    return turns * (100 + 3 * tiling.width + runs * (60 + 3 * tiling.width))


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    product = product.transposed() if tiling.swapped else product
    out = product.out
    settings = {
        **product.settings((tiling.height, tiling.width)),
        "a": product.a.strided(product.k),
        "b": product.b.strided(product.k),
        "k": product.k,
        "swapped": tiling.swapped,
        "has_odd_rows": out.column == out.itemsize and not out.is_paired(product.n),
    }
    buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
    return [Step(f"matmul_shallow_{product.form}_{tiling.width}", buffers, settings)]


FAMILY = Family(Tiling, accepts, candidates, cost, steps)
