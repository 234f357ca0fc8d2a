"""The family for a few tiles of 8×8: dots, long thin sums and batches of tiny matrices."""

import math
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, needs_packing
from pmpp.gemm.product import Product
from pmpp.gemm.sm80 import small_k as shallow
from pmpp.gemm.split_k import in_spans, most_splits, span_of
from pmpp.problems.matmul import RADIX

DEPTH = 64
#: The sides of the square that a product takes of one instruction's sums.
SIDES = (1, 2, 4, 8)
#: Warps on each multiprocessor that keep enough loads in flight, and that are worth starting.
WARPS, FEWEST_LONE_WARPS = 16, 6
#: With so few for each multiprocessor, `strip` and `sliver` are faster: they load a chunk at once.
FEW_CHUNKS = 2
#: Each tile reads its lines again, so a larger result is better served by larger tiles.
MOST_TILES = 9
#: The chunks for each multiprocessor from which folding pays: for a dot, and for any other result.
FEWEST_FOLDED_CHUNKS = (20, 48)


class Tiling(NamedTuple):
    splits: int = 1
    #: Whether a block adds up a whole group of chunks, if it has the threads for that.
    folds: bool = False


def accepts(product: Product, card: Card) -> bool:
    if product.keeps_sums or product.tf32:
        return False
    side, chunks = _side(product), ceil_div(product.k, product.chunk)
    tiles = math.prod(product.grid((side, side)))
    warps = product.tiles((side, side)) * chunks
    if tiles > 1:
        is_thin = product.form != "pieces" and tiles <= MOST_TILES and chunks > 1
        return (
            is_thin
            and product.count * chunks >= 2 * FEW_CHUNKS * card.num_sms
            and needs_packing(product, card)
        )
    if side == SIDES[-1]:
        # A warp now goes through its slabs alone. Other families do better with a shallow product,
        # and with a long one whose chunks are too few to hide that.
        fewest = WARPS if product.form == "pieces" else FEWEST_LONE_WARPS
        return product.k > shallow.MAX_K and (
            product.k <= 2 * DEPTH or warps >= fewest * card.num_sms
        )
    has_one_round = min(product.k, product.chunk) <= DEPTH * SIDES[-1] // side
    return has_one_round or warps > FEW_CHUNKS * card.num_sms


def candidates(product: Product, card: Card) -> list[Tiling]:
    wanted = WARPS * SIDES[-1] * card.num_sms // product.count
    plain = Tiling(max(min(wanted, most_splits(product)), 1))
    if not product.batch_invariant or product.k <= product.chunk:
        return [plain]
    least = FEWEST_FOLDED_CHUNKS[_side(product) > 1] * card.num_sms
    both = [plain, Tiling(folds=True)]
    return both[::-1] if product.k >= least * product.chunk else both


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    side, part = _side(product), span_of(product, tiling.splits)
    parts = RADIX if tiling.folds and side < SIDES[-1] else 1
    span, slabs = parts * part, ceil_div(min(part, product.k), DEPTH)
    # A folding block is kept to 256 threads if it can be, so that two share a multiprocessor.
    lines = 2 if parts > 1 else SIDES[-1]
    ways = max(ways for ways in SIDES if ways == 1 or ways <= min(slabs, lines // side))

    def launch(product: Product, spans: int) -> Step:
        settings = {
            **product.epilogue_settings(),
            "batch": product.batch,
            "grid": product.grid((side, side)),
            "threads": max(4 * side * ways * parts, 64),
            "side": side,
            "ways": ways,
            "parts": parts,
            # Only whole slabs are read in pairs, so K may be odd.
            "a": product.a.strided(DEPTH),
            "b": product.b.strided(DEPTH),
            "k": product.k,
            "span": span,
            "spans": spans,
        }
        buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
        return Step(f"matmul_tiny_{product.form}", buffers, settings)

    return in_spans(product, span, scratch, launch)


def _side(product: Product) -> int:
    return next((side for side in SIDES if side >= max(product.m, product.n)), SIDES[-1])


FAMILY = Family(Tiling, accepts, candidates, None, steps)
