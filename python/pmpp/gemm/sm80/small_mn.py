"""The kernel for results of a few 8×8 tiles: dots, long thin sums and batches of tiny matrices.

A warp puts several such products along the diagonal of one mma.sync.
"""

from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import K_BLOCK, Product
from pmpp.gemm.split_k import in_slices, max_splits, slice_length

#: The sides of the square that a product takes of that diagonal.
SIDES = (1, 2, 4, 8)
#: The warps on each SM that keep enough loads in flight.
WARPS_PER_SM = 16


class Tiling(NamedTuple):
    splits: int = 1


def candidates(product: Product, card: Card) -> list[Tiling]:
    wanted = WARPS_PER_SM * SIDES[-1] * card.num_sms // product.batch_size
    return [Tiling(max(min(wanted, max_splits(product)), 1))]


def _side(product: Product, slice_k: int, card: Card) -> int:
    """The side that covers the result, or a smaller one if a few long sums leave warps idle."""
    whole = next((side for side in SIDES if side >= max(product.m, product.n)), SIDES[-1])
    sums = product.batch_size * ceil_div(product.k, max(slice_k, 1))

    def suits(side: int) -> bool:
        warps = sums * ceil_div(product.m, side) * ceil_div(product.n, side)
        is_long = min(slice_k, product.k) * side >= K_BLOCK * SIDES[-1]
        return side == whole or (is_long and warps <= WARPS_PER_SM * card.num_sms)

    return next(filter(suits, SIDES))


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    slice_k = slice_length(product, tiling.splits)
    side = _side(product, slice_k, card)
    # One sum takes several squares of the diagonal, which load consecutive k_blocks at once.
    k_blocks = ceil_div(min(slice_k, product.k), K_BLOCK)
    ways = max(ways for ways in SIDES if ways <= min(k_blocks, SIDES[-1] // side))

    def launch(product: Product, slices: int) -> Step:
        settings = {
            **product.epilogue_settings(),
            "batch": product.batch,
            "grid": product.grid((side, side)),
            "side": side,
            "ways": ways,
            # Only whole k_blocks are read in pairs, so K may be odd.
            "a": product.a.tensor_ref(K_BLOCK),
            "b": product.b.tensor_ref(K_BLOCK),
            "k": product.k,
            "slice_k": slice_k,
            "slices": slices,
        }
        buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
        return Step(f"gemm_small_mn_{product.format}", buffers, settings)

    return in_slices(product, slice_k, scratch, launch)


FAMILY = Family(Tiling, candidates, None, steps)
