"""Which work the fitted kernel takes, and with which tiling."""

import functools
from collections.abc import Iterator

import numpy as np

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.gemm.packing import needs_packing
from pmpp.gemm.product import Product
from pmpp.gemm.sm90.swap_ab import cost, space
from pmpp.gemm.sm90.swap_ab.tiling import MAX_GROUPS, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work

#: More rows than this of a result that is not whole vectors are too slow to write one by one.
MAX_SCATTERED_ROWS = 128
#: Fewer rows than this fit the steps of 64 too badly to be worth the comparison.
FEWEST_SWAPPED_ROWS = 112


def accepts(work: Work, card: Card) -> bool:
    product = work.product
    if card.arch != 90 or product.a.itemsize != 2 or product.residual or work.groups > MAX_GROUPS:
        return False
    if (product.bias and product.bias.row) or (product.keeps_sums and not work.up):
        return False
    if not (work.groups or work.up) and _is_bound_by_its_epilogue(product, card):
        return False
    may_scatter = not (work.groups or product.keeps_sums)
    return (
        (work.writes_vectors or (may_scatter and product.m <= MAX_SCATTERED_ROWS))
        and (product.a.has_aligned_rows(product.k, VECTOR_BYTES) or work.has_transposed_tokens)
        and not needs_packing(product, card)
        and (not work.up or work.up[1:] == product.b[1:])
        and bool(space.blocks_for(work))
    )


def _is_bound_by_its_epilogue(product: Product, card: Card) -> bool:
    """The `hopper` family hides more of that behind the next tile's products."""
    sums = product.count * product.m * product.n // card.num_sms
    if product.activation:
        return product.m >= 256 and product.k <= 4096 and sums > 128 * 192
    # In a batch the operands come from DRAM too, and every tile waits for them.
    return product.count > 1 and product.k <= 128 and sums > 8 * 128 * 256


def ranked(work: Work, card: Card, costs: cost.Costs = cost.COSTS) -> Iterator[Tiling]:
    """Every tiling for `work`, the fastest by the model first."""
    m, n, k = work.product.m, work.product.n, work.product.k
    tables, times = [], []
    # Tiles that go straight across read all of `a` again in every wave.
    is_near = m > n or 2 * m * k <= card.l2_bytes // 2
    may_swap = work.can_swap and m >= FEWEST_SWAPPED_ROWS and is_near
    for swapped in (False, True) if may_swap else (False,):
        seen = work.under(swapped)
        tilings = space.tilings(seen, card)
        tables.append(np.transpose(tilings))
        times.append(cost.time_of(cost.load_of(seen, tilings, card), costs))
    table = np.concatenate(tables)
    for index in np.concatenate(times).argsort():
        tiling = Tiling(*table[index].tolist())
        yield tiling._replace(
            ping_pong=bool(tiling.ping_pong), folds=bool(tiling.folds), swapped=bool(tiling.swapped)
        )


def candidates(work: Work, card: Card) -> Iterator[Tiling]:
    """The best of each kind of block, alone and in a cluster."""
    seen = set()
    for each in ranked(work, card):
        kind = (
            each.stack,
            each.consumers,
            each.ping_pong,
            each.folds,
            each.blocks > 1,
            each.splits > 1,
            each.swapped,
        )
        if kind not in seen:
            seen.add(kind)
            yield each


@functools.lru_cache(maxsize=4096)
def choose(work: Work, card: Card) -> Tiling:
    return next(ranked(work, card))
