"""The family that reads operands at any strides, for products that would not repay packing."""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import GATHER_TILES, gather_shares
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, needs_packing
from pmpp.gemm.product import Product
from pmpp.gemm.split_k import in_spans, most_splits, span_of

DEPTH = 64
#: The warps whose registers fill a multiprocessor, and the shared memory that a block adds.
WARPS, RESERVED_BYTES = 16, 1280
#: Tile rows that go across together: more reuse of `b` in L2 against more of `a` to keep there.
BAND = 8


class Tiling(NamedTuple):
    height: int
    width: int
    #: Blocks on one multiprocessor, which share its warps.
    residents: int = 1
    splits: int = 1

    def consumers(self, form: str) -> int:
        """Warps."""
        rows, columns, _ = gather_shares(form, (self.height, self.width))
        return self.height // rows * (self.width // columns)

    @property
    def team(self) -> int:
        """The warps that load one slab together."""
        return GATHER_TILES[self.height, self.width][2]


def accepts(product: Product, card: Card) -> bool:
    m, n, k = product.m, product.n, product.k
    if product.keeps_sums or product.tf32:
        return False
    if product.form == "pieces":
        return m * n <= 48 * (m + n) or product.count * m * n * k <= 1 << 24
    small = product.count * m * n * k <= 1 << 24
    return needs_packing(product, card) and (m * n <= 32 * (m + n) or small)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    for tile in GATHER_TILES:
        for residents in 1, 2, 4:
            tiling = Tiling(*tile, residents)
            if _teams(product, tiling, card) < 1:
                continue
            yield tiling
            blocks = residents * card.num_sms // product.tiles(tile)
            if (splits := min(blocks, most_splits(product))) > 1:
                yield tiling._replace(splits=splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Cycles on the busiest multiprocessor."""
    span = min(span_of(product, tiling.splits), product.k)
    spans = ceil_div(product.k, span)
    tiles = product.tiles((tiling.height, tiling.width)) * spans
    rounds = ceil_div(tiles, tiling.residents * card.num_sms)
    together = min(tiling.residents, ceil_div(tiles, card.num_sms))
    pieces, filled = product.form == "pieces", min(span, DEPTH) / DEPTH
    lines = min(product.m, tiling.height) + min(product.n, tiling.width)
    area = tiling.height * tiling.width
    chain = (700 if pieces else 160) * filled
    work = (area * 0.3 + lines * 8 if pieces else area * 0.05 + lines * 3) * filled + 100
    wait = (1800 + (40 if pieces else 15) * lines / tiling.team) / _teams(product, tiling, card)
    slab = max(chain, together * work, wait)
    finish = 500 + area / tiling.consumers(product.form)
    return rounds * (ceil_div(span, DEPTH) * slab + finish) + (4000 if spans > 1 else 0)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span, tile = span_of(product, tiling.splits), (tiling.height, tiling.width)

    def launch(product: Product, spans: int) -> Step:
        settings = {
            **product.settings(tile, BAND),
            "a": product.a.strided(product.k),
            "b": product.b.strided(product.k),
            "k": product.k,
            "span": span,
            "spans": spans,
            "k_steps": ceil_div(min(span, product.k), DEPTH),
            "teams": _teams(product, tiling, card),
            "is_square": product.n <= product.m <= min(tile) and product.a[1:] == product.b[1:],
            "blocks": min(product.tiles(tile), tiling.residents * card.num_sms),
        }
        buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
        return Step(f"matmul_gather_{product.form}_{tile[0]}x{tile[1]}", buffers, settings)

    return in_spans(product, span, scratch, launch)


def _teams(product: Product, tiling: Tiling, card: Card) -> int:
    """As many as a block's share of the warps and of shared memory holds."""
    slot = (3 if product.form == "pieces" else 1) * (tiling.height + tiling.width) * 2 * DEPTH
    return min(
        (WARPS // tiling.residents - tiling.consumers(product.form)) // tiling.team,
        (card.shared_memory // tiling.residents - RESERVED_BYTES) // slot,
    )


FAMILY = Family(Tiling, accepts, candidates, cost, steps)
