"""The family for fp32 with a short side or few sums, whose warps share out the slabs of K."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import SLIVER_HEIGHTS
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import Product
from pmpp.gemm.sm90 import skinny_fp32 as narrow
from pmpp.gemm.split_k import in_spans, most_splits, span_of
from pmpp.problems.matmul import RADIX

#: An instruction's lines of each operand, and the terms in a line.
ROWS, COLUMNS, DEPTH = 16, 8, 64
#: Slabs are added four at a time, and only the last of those may end a chunk. So a round has a
#: multiple of four, or fewer than three.
WORKERS = (1, 2, 4, 8, 12)
#: The warps whose registers fill a multiprocessor.
WARPS = 20
#: The slabs of whole tiles that a multiprocessor gets through while another family starts.
#: They are fewer for a short K, where the start of each tile counts.
SLABS_TO_START = 8
#: Past so many for each multiprocessor `narrow` is faster: with up to four columns and `a`
#: contiguous along K, with those and `a` transposed, and with more columns.
MOST_SLABS = (256, 96, 32)


class Tiling(NamedTuple):
    height: int
    width: int
    #: The warps that multiply.
    workers: int
    #: Whether a block adds up a whole group of chunks.
    folds: bool = False
    splits: int = 1

    @property
    def slabs(self) -> int:
        """That a worker takes at once."""
        return ROWS // self.height

    @property
    def shared_bytes(self) -> int:
        """Each worker's two stages, its planes of `b`, and its parts of two rounds."""
        lines = self.slabs * self.width
        return self.workers * (2 * (288 * ROWS + 272 * lines) + 400 * lines + 512 * self.width)

    def residents(self, card: Card) -> int:
        """Blocks on one multiprocessor."""
        warps = self.workers + ceil_div(self.height * self.width, 32)
        return min(card.shared_memory // self.shared_bytes, WARPS // warps)

    def span(self, product: Product) -> int:
        return product.chunk * RADIX if self.folds else span_of(product, self.splits)


def accepts(product: Product, card: Card) -> bool:
    if product.form != "pieces" or product.keeps_sums:
        return False
    tall = product.upright()
    slabs = tall.tiles((ROWS, COLUMNS)) * ceil_div(product.k, DEPTH)
    if tall.n > COLUMNS:
        # Every tile cuts its operands again. Other families cut them once, but they take longer to
        # start, and go through a chunk's slabs one after another.
        in_chunk = ceil_div(min(product.k, product.chunk), DEPTH)
        return slabs <= (min(SLABS_TO_START, 3 * in_chunk) + in_chunk) * card.num_sms
    most = MOST_SLABS[2 if tall.n > COLUMNS // 2 else _reading(tall)[1]]
    return slabs <= most * card.num_sms or not narrow.accepts(product, card)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    tall = product.upright()
    for height, workers in itertools.product(SLIVER_HEIGHTS, WORKERS):
        tiling = Tiling(height, min(tall.n, COLUMNS * height // ROWS), workers)
        if not (residents := tiling.residents(card)):
            continue
        yield tiling
        if product.k > product.chunk:
            yield tiling._replace(folds=True)
        blocks = residents * card.num_sms // tall.tiles((height, tiling.width))
        if (splits := min(blocks, most_splits(product))) > 1:
            yield tiling._replace(splits=splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Nanoseconds on the busiest multiprocessor, fitted to an H100's timings of 880 shapes."""
    tall, span = product.upright(), min(tiling.span(product), product.k)
    spans, turns = ceil_div(product.k, span), ceil_div(span, tiling.slabs * DEPTH)
    blocks = ceil_div(tall.tiles((tiling.height, tiling.width)) * spans, card.num_sms)
    together, (run, is_transposed) = min(blocks, tiling.residents(card)), _reading(tall)
    turn = 77 + 8 * tiling.slabs * tiling.width
    turn += 33 if run == 1 else 7 * (is_transposed and tiling.slabs == 1)
    # Blocks that share a multiprocessor fill the time in which one of them meets.
    work = blocks * (turns * turn + 105 * tiling.workers) * (1 + 0.14 / together)
    latency = ceil_div(blocks, together) * (550 + 6.6 * turn * ceil_div(turns, tiling.workers))
    dram = product.operand_bytes / 3000
    return (work**2 + latency**2 + dram**2) ** 0.5 + (1100 if spans > 1 else 0)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span = tiling.span(product)

    def launch(product: Product, spans: int) -> Step:
        tall = product.upright()
        settings = {
            **tall.epilogue_settings(),
            "batch": tall.batch,
            "a": tall.a.strided(tall.k),
            "b": tall.b.strided(tall.k),
            "k": tall.k,
            "span": span,
            "spans": spans,
            "chunk": tall.chunk,
            "swapped": tall is not product,
            "width": ceil_div(tall.n, ceil_div(tall.n, tiling.width)),
            "workers": tiling.workers,
        }
        buffers = [tall.a.buffer, tall.b.buffer, *tall.epilogue_buffers()]
        run, is_transposed = _reading(tall)
        kernel = f"matmul_sliver_pieces_{tiling.height}_{run}" + "_transposed" * is_transposed
        return Step(kernel, buffers, settings)

    return in_spans(product, span, scratch, launch)


def _reading(tall: Product) -> tuple[int, bool]:
    """The values of `a` that a lane copies at once, and whether its neighbours lie across K."""
    is_transposed = bool(0 < tall.a.row < tall.a.column)
    view, length = (tall.a.transposed(), tall.m) if is_transposed else (tall.a, tall.k)
    return 4 if view.has_whole_vectors(length) else 1, is_transposed


FAMILY = Family(Tiling, accepts, candidates, cost, steps)
