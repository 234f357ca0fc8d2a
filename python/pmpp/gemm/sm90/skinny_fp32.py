"""The Hopper family for fp32 with one short side, which reads the large operand once."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import NARROW_WIDTHS
from pmpp.gemm.family import Family
from pmpp.gemm.packing import (
    Copy,
    Scratch,
    copied,
    in_lines,
    is_transposed,
    pack,
    readable,
)
from pmpp.gemm.product import MAX_EXTENT, Product, View
from pmpp.gemm.split_k import in_spans, most_splits, span_of
from pmpp.problems.matmul import RADIX

HEIGHT, DEPTH = 64, 64
#: Each tile cuts the wide operand again, so a longer short side is better served by packing it.
MOST_COLUMNS = 192
#: With so few rows other families leave much of the card idle, which is worth copying an operand.
FEW_ROWS = 2048
#: So is a result of so few sums over several chunks, unless `gather` has tiles for its columns.
FEW_SUMS, FEW_COLUMNS = 1 << 17, 64
#: The kernel cuts this many columns itself as fast as DRAM delivers the wide operand.
MOST_UNCUT_COLUMNS = 4
#: `sliver` serves this many columns at any size. It needs no copy, and its tiles are lower.
SLIVER_COLUMNS, FEWEST_BLOCKS = 8, 66


class Tiling(NamedTuple):
    #: The kernel's.
    width: int
    #: Whether a tile has half the rows and columns, and takes two slabs at a time.
    halved: bool = False
    #: Whether a block adds up a whole group of chunks.
    folds: bool = False
    splits: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        return HEIGHT >> self.halved, self.width >> self.halved

    @property
    def depth(self) -> int:
        """Of a stage."""
        return DEPTH << self.halved

    def span(self, product: Product) -> int:
        return product.chunk * RADIX if self.folds else span_of(product, self.splits, self.depth)


TILINGS = (*map(Tiling, NARROW_WIDTHS), *(Tiling(x, halved=True) for x in NARROW_WIDTHS[1:]))


def accepts(product: Product, card: Card) -> bool:
    if card.arch != 90 or product.form != "pieces":
        return False
    tall, k = product.upright(), product.k
    rows, columns = (math.prod(view.stored(tall.batch)) for view in (tall.a, tall.b))
    rows, columns = rows * tall.m, columns * tall.n
    if not (HEIGHT <= tall.m < MAX_EXTENT // 2 and DEPTH <= k < MAX_EXTENT // 2):
        return False
    is_small = rows <= FEW_ROWS and tall.n > SLIVER_COLUMNS
    if is_small and k > product.chunk and columns > FEW_COLUMNS and rows * columns <= FEW_SUMS:
        return True
    if tall.n > MOST_COLUMNS or rows < 4 * columns or not (is_small or _is_read_in_place(tall)):
        return False
    if tall.n > SLIVER_COLUMNS:
        return rows * k >= 1 << 19
    spans = max(ceil_div(k, product.chunk), most_splits(product))
    return (
        rows * k >= 1 << 21 and tall.tiles((HEIGHT // 2, NARROW_WIDTHS[0])) * spans >= FEWEST_BLOCKS
    )


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    tall = product.upright()
    for tiling in TILINGS:
        yield tiling
        if product.k > product.chunk:
            yield tiling._replace(folds=True)
        for waves in 1, 2, 4:
            splits = waves * card.num_sms // tall.tiles(tiling.tile)
            if (splits := min(splits, most_splits(product))) > 1:
                yield tiling._replace(splits=splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Nanoseconds on the busiest multiprocessor, or for DRAM if that takes longer."""
    span = min(tiling.span(product), product.k)
    spans = ceil_div(product.k, span)
    tiles = product.upright().tiles(tiling.tile) * spans
    tile = ceil_div(span, tiling.depth) * (440 + 8 * tiling.width) + 10 * tiling.width
    on_chip, dram = ceil_div(tiles, card.num_sms) * tile, product.operand_bytes / 3000
    reduce = 2000 + spans * product.part_bytes / 1500 if spans > 1 else 0
    return (on_chip**4 + dram**4) ** 0.25 + reduce


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """Only the short operand is cut into planes. The wide one is copied if TMA cannot read it."""
    tall = product.upright()
    wide, short = tall.a, tall.b
    copies: list[Copy] = []
    if not _is_read_in_place(tall):
        wide, copies = copied(wide, tall.m, tall, scratch, may_transpose=True, cuts=False)
    if tall.n > MOST_UNCUT_COLUMNS:
        short, cuts = readable(short, tall.n, tall, scratch, by_tma=True, along_k=True)
        copies += cuts
    a, b = (wide, short) if tall is product else (short, wide)
    return replace(product, a=a, b=b), pack(copies)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span, tile, batch = tiling.span(product), tiling.tile, product.batch

    def launch(product: Product, spans: int) -> Step:
        tall, k = product.upright(), product.k
        wide, planes, transposed = tall.a, tall.b, is_transposed(tall.a, k)
        length, lines, pitch = (tall.m, k, wide.column) if transposed else (k, tall.m, wide.row)
        wide_box = (DEPTH if transposed else HEIGHT // 2, 1)
        planes_box = (tile[1], 1 if tiling.halved else 3)
        is_cut = planes.itemsize == 2
        settings = {
            **tall.settings(tile),
            "k": k,
            "span": span,
            "halved": tiling.halved,
            # L2 could not keep it for the next call, and at most two tiles read it.
            "evicts_first": tall.n <= 2 * tile[1] and 4 * tall.m * k > card.l2_bytes // 2,
            "spans": spans,
            "chunk": tall.chunk,
            "swapped": tall is not product,
            "transposed": transposed,
            "blocks": min(tall.tiles(tile), card.num_sms),
            "has_batch": [
                step != 0 for view in (wide, planes) for step in (view.inner, view.outer)
            ],
            "wide_map": _layout(wide, batch, (2 * length, lines, 1), pitch, wide_box),
            "planes_map": (
                _layout(planes, batch, (k, tall.n, 3), planes.row, planes_box) if is_cut else ()
            ),
            "uncut": (0,) * 6 if is_cut else planes.strided(k),
        }
        buffers = [wide.buffer, planes.buffer, *tall.epilogue_buffers()]
        return Step(f"matmul_narrow_pieces_{tiling.width}", buffers, settings)

    return in_spans(product, span, scratch, launch)


def _is_read_in_place(tall: Product) -> bool:
    if is_transposed(tall.a, tall.k):
        return in_lines(tall.a.transposed(), tall.k, tall.m, by_tma=True)
    return in_lines(tall.a, tall.m, tall.k, by_tma=True)


def _layout(
    view: View, batch: tuple[int, int], sizes: tuple[int, ...], pitch: int, box: tuple[int, int]
) -> tuple[int, ...]:
    """A `TensorLayout` of 16-bit elements, with 64 of them in a line of its box."""
    strides = (stride or VECTOR_BYTES for stride in (pitch, view.plane, view.inner, view.outer))
    return (2, *sizes, *view.stored(batch), *strides, 64, *box)


FAMILY = Family(Tiling, accepts, candidates, cost, steps, arrange)
