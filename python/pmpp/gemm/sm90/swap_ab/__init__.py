"""The wgmma kernel for aligned 16-bit operands, dense, grouped or gated, whose tiles fit any M.

It computes the transposed product. The columns of `b`, here called weights, take wgmma's fixed side
of 64. The rows of `a`, here called tokens, take the side that comes in steps of 8.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pmpp.core.card import Card
from pmpp.gemm.family import Family
from pmpp.gemm.packing import needs_packing
from pmpp.gemm.product import MAX_EXTENT, Product
from pmpp.gemm.sm90.swap_ab import space
from pmpp.gemm.sm90.swap_ab.cost import load_of, nanoseconds
from pmpp.gemm.sm90.swap_ab.launch import steps
from pmpp.gemm.sm90.swap_ab.tiling import MAX_GROUPS, MAX_JOINED, Tiling
from pmpp.gemm.sm90.swap_ab.work import Work


def supports(product: Product, card: Card) -> bool:
    """Whether the kernel can compute `product` from its operands where they lie."""
    if card.arch != 90 or product.a.itemsize != 2:
        return False
    if (product.bias and product.bias.row) or (product.stores_aux and not product.up):
        return False
    work, residual = Work(product), product.residual
    if residual and not (
        work.writes_vectors and residual.itemsize == 2 and residual.has_whole_vectors(product.n)
    ):
        return False
    return (
        product.groups <= MAX_GROUPS
        and (work.writes_vectors or not (product.groups or product.stores_aux))
        and (product.a.has_aligned_rows(product.k) or work.has_transposed_tokens)
        and not needs_packing(product, card)
        and (not product.up or product.up[1:] == product.b[1:])
        and any(space.can_serve(cta, work) for cta in space.CTAS)
    )


def join(parts: Sequence[Product], card: Card) -> Product | None:
    """The product that stands for plain ones of the same `a`, if one launch can compute them.

    Each must sum K as a single chunk, as the launch does, so that it keeps its own bits.
    """

    def fits(each: Product) -> bool:
        work = Work(each)
        return (
            (each.m, each.a, each.batch_size) == (parts[0].m, parts[0].a, 1)
            and 0 < each.k <= each.chunk
            and work.writes_vectors
            and not work.has_transposed_weights
            and supports(each, card)
        )

    if not (1 < len(parts) <= MAX_JOINED and all(map(fits, parts))):
        return None
    whole = parts[0]._replace(n=sum(each.n for each in parts), bias=None, joined=tuple(parts))
    return whole if max(whole.n, whole.tiles((8, 8))) <= MAX_EXTENT // 2 else None


def estimate(product: Product, card: Card) -> float:
    """The cost model's nanoseconds for the tiling that `product` would get."""
    tiling = FAMILY.choose(product, card)
    work = Work(product.representative(), tiling.swapped)
    return nanoseconds(load_of(work, tiling, card))


def ranked(product: Product, card: Card) -> Iterator[Tiling]:
    """Every tiling for `product`, the fastest by the cost model first."""
    tables, times = [], []
    for work in space.orientations(product, card):
        tables.append(space.tilings(work, card))
        times.append(nanoseconds(load_of(work, space.Tilings(*tables[-1]), card)))
    table = np.concatenate(tables, axis=1)
    return (Tiling(*table[:, index].tolist()) for index in np.concatenate(times).argsort())


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    """The fastest tiling of each kind that runs different code in the kernel."""
    seen = set()
    for each in ranked(product, card):
        cta = each.atoms, each.consumers, each.ping_pong, each.reduces_in_cta
        kind = (*cta, each.cluster_size > 1, each.splits > 1, each.swapped)
        if kind not in seen:
            seen.add(kind)
            yield each


FAMILY = Family(Tiling, candidates, None, steps)
