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
from pmpp.problems.matmul import RADIX

#: The sides of the square that a product takes of that diagonal.
SIDES = (1, 2, 4, 8)
#: The warps on each SM that keep enough loads in flight.
WARPS_PER_SM = 16
#: The chunks for each SM from which reducing in the CTA pays: for a dot, and for any other result.
MIN_REDUCED_CHUNKS = (20, 48)


class Tiling(NamedTuple):
    splits: int = 1
    #: Whether a CTA adds up `RADIX` chunks itself, if it has the threads for that.
    reduces_in_cta: bool = False


def candidates(product: Product, card: Card) -> list[Tiling]:
    wanted = WARPS_PER_SM * SIDES[-1] * card.num_sms // product.batch_size
    plain = Tiling(max(min(wanted, max_splits(product)), 1))
    if not product.batch_invariant or product.k <= product.chunk:
        return [plain]
    least = MIN_REDUCED_CHUNKS[_side(product) > 1] * card.num_sms
    both = [plain, Tiling(reduces_in_cta=True)]
    return both[::-1] if product.k >= least * product.chunk else both


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    side, chunk = _side(product), slice_length(product, tiling.splits)
    chunks = RADIX if tiling.reduces_in_cta and side < SIDES[-1] else 1
    k_blocks = ceil_div(min(chunk, product.k), K_BLOCK)
    # One sum takes several squares of the diagonal, which load consecutive k_blocks at once. A CTA
    # that reduces is kept to 256 threads if it can be, so that two share an SM.
    diagonal = 2 if chunks > 1 else SIDES[-1]
    ways = max(ways for ways in SIDES if ways == 1 or ways <= min(k_blocks, diagonal // side))

    def launch(product: Product, slices: int) -> Step:
        settings = {
            **product.epilogue_settings(),
            "batch": product.batch,
            "grid": product.grid((side, side)),
            "threads": max(4 * side * ways * chunks, 64),
            "side": side,
            "ways": ways,
            "chunks": chunks,
            # Only whole k_blocks are read in pairs, so K may be odd.
            "a": product.a.tensor_ref(K_BLOCK),
            "b": product.b.tensor_ref(K_BLOCK),
            "k": product.k,
            "slice_k": chunks * chunk,
            "slices": slices,
        }
        buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
        return Step(f"gemm_small_mn_{product.format}", buffers, settings)

    return in_slices(product, chunks * chunk, scratch, launch)


def _side(product: Product) -> int:
    return next((side for side in SIDES if side >= max(product.m, product.n)), SIDES[-1])


FAMILY = Family(Tiling, candidates, None, steps)
