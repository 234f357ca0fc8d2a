"""The family for results of at most 8×8: dots, long thin sums and batches of tiny matrices."""

from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.ops.matmul.cuda import shallow
from pmpp.ops.matmul.cuda.family import Family
from pmpp.ops.matmul.cuda.packing import Scratch
from pmpp.ops.matmul.cuda.product import Product
from pmpp.ops.matmul.cuda.spans import in_spans, most_splits, span_of
from pmpp.ops.matmul.problem import RADIX

DEPTH = 64
#: The sides of the square that a product takes of one instruction's sums.
SIDES = (1, 2, 4, 8)
#: Warps on each multiprocessor that keep enough loads in flight, and that are worth starting.
WARPS, FEWEST_LONE_WARPS = 16, 6


class Tiling(NamedTuple):
    splits: int = 1
    #: Slabs of one sum that are loaded at the same time.
    ways: int = 1
    #: Whether a block adds up a whole group of chunks.
    folds: bool = False


def accepts(product: Product, card: Card) -> bool:
    side = max(product.m, product.n)
    if side > SIDES[-1] or product.keeps_sums or product.tf32:
        return False
    if side <= SIDES[-2]:
        return True
    # A warp now holds one product, and goes through its slabs alone. Other families do better with
    # a shallow one, and with a long one whose chunks are too few to hide that.
    warps = product.count * ceil_div(product.k, product.chunk)
    return product.k > shallow.MAX_K and (
        product.k <= 2 * DEPTH or warps >= FEWEST_LONE_WARPS * card.multiprocessors
    )


def candidates(product: Product, card: Card) -> list[Tiling]:
    wanted = WARPS * SIDES[-1] * card.multiprocessors // product.count
    splits = max(min(wanted, most_splits(product)), 1)
    side, slabs = _side(product), ceil_div(min(span_of(product, splits), product.k), DEPTH)
    ways = [ways for ways in reversed(SIDES) if ways <= min(slabs, SIDES[-1] // side)]
    found = [Tiling(splits, each) for each in ways]
    if product.batch_invariant and product.k > product.chunk:
        found += [Tiling(1, each, True) for each in ways if side * each <= 4]
    return found


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    side, parts = _side(product), RADIX if tiling.folds else 1
    span = parts * span_of(product, tiling.splits)

    def launch(product: Product, spans: int) -> Step:
        settings = {
            **product.epilogue_settings(),
            "batch": product.batch,
            "grid": product.grid((side, side)),
            "threads": max(4 * side * tiling.ways * parts, 64),
            "side": side,
            "ways": tiling.ways,
            "parts": parts,
            "prefetches": min(span // parts, product.k) > DEPTH * tiling.ways,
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


FAMILY = Family(Tiling, accepts, candidates, lambda product, tiling, card: 0.0, steps)
