"""The family for small 16-bit products with a short side, whose warps share out the slabs of K."""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import STRIP_WIDTHS
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, needs_packing
from pmpp.gemm.product import Product
from pmpp.gemm.split_k import in_spans, most_splits, span_of

HEIGHT, DEPTH = 16, 64
#: The warps whose registers fill a multiprocessor.
WARPS = 16


class Tiling(NamedTuple):
    warps: int
    splits: int = 1


def accepts(product: Product, card: Card) -> bool:
    tall, tile = product.upright(), _tile(product)
    if product.a.itemsize != 2 or product.keeps_sums or tall.n > tile[1]:
        return False
    # It saves latency alone: over more slabs, `gather` and `tiny` take fewer instructions.
    slabs = tall.tiles(tile) * ceil_div(product.k, DEPTH)
    return slabs <= 2 * WARPS * card.num_sms and needs_packing(product, card)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    for warps in 1, 2, 4, 8, 16:
        yield Tiling(warps)
        blocks = WARPS // warps * card.num_sms // product.upright().tiles(_tile(product))
        if (splits := min(blocks, most_splits(product))) > 1:
            yield Tiling(warps, splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Cycles on the busiest multiprocessor."""
    tall, tile = product.upright(), _tile(product)
    span = min(span_of(product, tiling.splits), product.k)
    spans, slabs = ceil_div(product.k, span), ceil_div(span, DEPTH)
    blocks = ceil_div(tall.tiles(tile) * spans, card.num_sms)
    waves = ceil_div(blocks, WARPS // tiling.warps)
    latency = waves * (2000 + (700 + 32 * sum(tile)) * ceil_div(slabs, tiling.warps))
    work = blocks * (slabs * (20 + 7 * sum(tile)) + 50 * tiling.warps)
    return (latency**2 + work**2) ** 0.5 + (4000 if spans > 1 else 0)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span, tile = span_of(product, tiling.splits), _tile(product)

    def launch(product: Product, spans: int) -> Step:
        tall = product.upright()
        settings = {
            **tall.settings(tile),
            "a": tall.a.strided(tall.k),
            "b": tall.b.strided(tall.k),
            "k": tall.k,
            "span": span,
            "spans": spans,
            "warps": tiling.warps,
        }
        buffers = [tall.a.buffer, tall.b.buffer, *tall.epilogue_buffers()]
        return Step(f"matmul_strip_{product.form}_{tile[1]}", buffers, settings)

    return in_spans(product, span, scratch, launch)


def _tile(product: Product) -> tuple[int, int]:
    """Of the upright product."""
    columns = min(product.m, product.n)
    return HEIGHT, next((each for each in STRIP_WIDTHS if each >= columns), STRIP_WIDTHS[-1])


FAMILY = Family(Tiling, accepts, candidates, cost, steps)
