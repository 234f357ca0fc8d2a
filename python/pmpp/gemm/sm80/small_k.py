"""The kernel for K up to 32, at any strides: tall, wide and low-rank products."""

import itertools
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import SMALL_K_WIDTHS
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import Product

MAX_K = 32
#: A swapped tile writes single elements, which pays only where most of its 16 rows would be empty.
MAX_SWAPPED_ROWS = 8
#: A taller tile reads `b` less often, but leaves fewer warps to hide the loads.
HEIGHTS = (16, 32, 64, 128)
#: The warps on each SM that keep enough loads in flight.
WARPS_PER_SM = 32


class Tiling(NamedTuple):
    """One warp's tile."""

    height: int
    width: int
    #: Whether it covers the transposed product, and so goes along the rows of a wide one.
    swapped: bool = False


def candidates(product: Product, card: Card) -> list[Tiling]:
    swaps = (False, True) if product.m <= min(product.n, MAX_SWAPPED_ROWS) else (False,)
    return [Tiling(*each) for each in itertools.product(HEIGHTS, SMALL_K_WIDTHS, swaps)]


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """The instructions of one warp, times the waves of warps."""
    product = product.transposed() if tiling.swapped else product
    row_steps = ceil_div(min(product.m, tiling.height), 16)
    waves = max(product.tiles((tiling.height, tiling.width)) / (WARPS_PER_SM * card.num_sms), 1)
    return waves * (100 + 3 * tiling.width + row_steps * (60 + 3 * tiling.width))


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    product = product.transposed() if tiling.swapped else product
    settings = {
        **product.settings((tiling.height, tiling.width)),
        "a": product.a.tensor_ref(product.k),
        "b": product.b.tensor_ref(product.k),
        "k": product.k,
        "swapped": tiling.swapped,
    }
    buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
    return [Step(f"gemm_small_k_{product.format}_{tiling.width}", buffers, settings)]


FAMILY = Family(Tiling, candidates, cost, steps)
