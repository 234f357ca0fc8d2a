"""The family for products with few rows or few columns, whose warps share out the slabs of K."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import strip_tiles
from pmpp.ops.matmul.cuda.family import Family
from pmpp.ops.matmul.cuda.packing import Scratch, needs_packing
from pmpp.ops.matmul.cuda.product import Product
from pmpp.ops.matmul.cuda.spans import in_spans, most_splits, span_of
from pmpp.ops.matmul.problem import RADIX

HEIGHT, DEPTH = 16, 64
#: The warps whose registers fill a multiprocessor.
WARPS = 16


class Tiling(NamedTuple):
    warps: int
    #: Whether a block adds up a whole group of chunks.
    folds: bool = False
    splits: int = 1
    #: Of a tile.
    height: int = HEIGHT

    def span(self, product: Product) -> int:
        return product.chunk * RADIX if self.folds else span_of(product, self.splits)


def accepts(product: Product, card: Card) -> bool:
    tall, tile = _upright(product)
    if product.tf32 or product.keeps_sums or tall.n > tile[1]:
        return False
    if product.form == "pieces":
        return True
    # It saves latency alone: over more slabs, `gather` and `tiny` take fewer instructions.
    slabs = tall.tiles(tile) * ceil_div(product.k, DEPTH)
    return slabs <= 2 * WARPS * card.multiprocessors and needs_packing(product, card)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    heights = dict.fromkeys(height for height, _ in strip_tiles(product.form))
    for height, warps in itertools.product(heights, (1, 2, 4, 8, 16)):
        tall, tile = _upright(product, height)
        yield (tiling := Tiling(warps, height=height))
        if product.k > product.chunk and product.form == "pieces":
            yield tiling._replace(folds=True)
        blocks = WARPS // warps * card.multiprocessors // tall.tiles(tile)
        if (splits := min(blocks, most_splits(product))) > 1:
            yield tiling._replace(splits=splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Cycles on the busiest multiprocessor."""
    tall, tile = _upright(product, tiling.height)
    span = min(tiling.span(product), product.k)
    spans, slabs = ceil_div(product.k, span), ceil_div(span, DEPTH)
    blocks = ceil_div(tall.tiles(tile) * spans, card.multiprocessors)
    waves = ceil_div(blocks, WARPS // tiling.warps)
    latency = waves * (2000 + (700 + 32 * sum(tile)) * ceil_div(slabs, tiling.warps))
    work = blocks * (slabs * (20 + 7 * sum(tile)) + 50 * tiling.warps)
    return (latency**2 + work**2) ** 0.5 + (4000 if spans > 1 else 0)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span = tiling.span(product)

    def launch(product: Product, spans: int) -> Step:
        tall, tile = _upright(product, tiling.height)
        settings = {
            **tall.settings(tile),
            "a": tall.a.strided(tall.k),
            "b": tall.b.strided(tall.k),
            "k": tall.k,
            "span": span,
            "spans": spans,
            "chunk": tall.chunk,
            "swapped": tall is not product,
            "warps": tiling.warps,
        }
        buffers = [tall.a.buffer, tall.b.buffer, *tall.epilogue_buffers()]
        return Step(f"matmul_strip_{product.form}_{tile[0]}x{tile[1]}", buffers, settings)

    return in_spans(product, span, scratch, launch)


def _upright(product: Product, height: int = HEIGHT) -> tuple[Product, tuple[int, int]]:
    """The product with its shorter side across, and its tile."""
    tall = product.transposed() if product.m < product.n else product
    tiles = [tile for tile in strip_tiles(product.form) if tile[0] == height]
    return tall, next((tile for tile in tiles if tile[1] >= tall.n), tiles[-1])


FAMILY = Family(Tiling, accepts, candidates, cost, steps)
