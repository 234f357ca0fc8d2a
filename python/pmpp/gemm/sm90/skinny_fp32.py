"""The wgmma kernel for fp32 with one short side.

TMA reads the large operand once, as it is, and consumers split it into bf16x3 in registers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import SKINNY_WIDTHS
from pmpp.gemm import packing
from pmpp.gemm.family import Family, overlapped
from pmpp.gemm.packing import Scratch, has_loadable_rows, is_transposed
from pmpp.gemm.product import K_BLOCK, Product
from pmpp.gemm.sm90.hardware import tensor_layout
from pmpp.gemm.split_k import in_slices, max_splits, slice_length
from pmpp.problems.matmul import RADIX

HEIGHT = 64


class Tiling(NamedTuple):
    #: The width that the variant is compiled for.
    width: int
    #: Whether a tile has half the rows and columns, and takes two k_blocks at a time.
    halved: bool = False
    #: Whether a CTA adds up `RADIX` chunks itself.
    reduces_in_cta: bool = False
    splits: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        return HEIGHT >> self.halved, self.width >> self.halved

    @property
    def stage_k(self) -> int:
        return K_BLOCK << self.halved

    def slice_k(self, product: Product) -> int:
        if self.reduces_in_cta:
            return product.chunk * RADIX
        return slice_length(product, self.splits, self.stage_k)


TILINGS = (*map(Tiling, SKINNY_WIDTHS), *(Tiling(x, halved=True) for x in SKINNY_WIDTHS[1:]))


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    tall = product.tall()
    for tiling in TILINGS:
        yield tiling
        if product.k > product.chunk:
            yield tiling._replace(reduces_in_cta=True)
        for waves in 1, 2, 4:
            room = waves * card.num_sms // tall.tiles(tiling.tile)
            if (splits := min(room, max_splits(product))) > 1:
                yield tiling._replace(splits=splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Nanoseconds on the busiest SM, or for DRAM if that takes longer."""
    slice_k = min(tiling.slice_k(product), product.k)
    slices = ceil_div(product.k, slice_k)
    tiles = product.tall().tiles(tiling.tile) * slices
    tile = ceil_div(slice_k, tiling.stage_k) * (440 + 8 * tiling.width) + 10 * tiling.width
    on_chip, dram = ceil_div(tiles, card.num_sms) * tile, product.operand_bytes / 3000
    reduce = 2000 + slices * product.partials_bytes / 1500 if slices > 1 else 0
    return overlapped(4, on_chip, dram) + reduce


def reads_in_place(tall: Product) -> bool:
    """Whether TMA can read the large operand where it lies."""
    if is_transposed(tall.a, tall.k):
        return has_loadable_rows(tall.a.transposed(), tall.k, tall.m, by_tma=True)
    return has_loadable_rows(tall.a, tall.m, tall.k, by_tma=True)


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """Only the short operand is split in memory. The large one is copied if TMA cannot read it."""
    tall = product.tall()
    large = tall.a
    short, copies = packing.copied(tall.b, tall.n, tall, scratch, False, splits=True)
    if not reads_in_place(tall):
        large, more = packing.copied(large, tall.m, tall, scratch, True, splits=False)
        copies += more
    a, b = (large, short) if tall is product else (short, large)
    return product._replace(a=a, b=b), packing.pack(copies)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    slice_k, tile, batch = tiling.slice_k(product), tiling.tile, product.batch

    def launch(product: Product, slices: int) -> Step:
        tall, k = product.tall(), product.k
        large, short, transposed = tall.a, tall.b, is_transposed(tall.a, k)
        # The large operand's map counts each fp32 value as two elements of 16 bits.
        length, rows, pitch = (tall.m, k, large.column) if transposed else (k, tall.m, large.row)
        box = (64, K_BLOCK if transposed else HEIGHT // 2, 1)
        large_map = tensor_layout(
            large._replace(itemsize=2), batch, (2 * length, rows, 1), (pitch, 0), box
        )
        box = (K_BLOCK, tile[1], 1 if tiling.halved else 3)
        short_map = tensor_layout(short, batch, (k, tall.n, 3), (short.row, short.component), box)
        settings = {
            **tall.settings(tile),
            "k": k,
            "slice_k": slice_k,
            "halved": tiling.halved,
            # At most two tiles read the large operand, and L2 could not keep it for the next call.
            "evicts_first": tall.n <= 2 * tile[1] and 4 * tall.m * k > card.l2_bytes // 2,
            "slices": slices,
            "chunk": tall.chunk,
            "swapped": tall is not product,
            "transposed": transposed,
            "blocks": min(tall.tiles(tile), card.num_sms),
            "has_batch": [x != 0 for x in (large.inner, large.outer, short.inner, short.outer)],
            "large_map": large_map,
            "small_map": short_map,
        }
        buffers = [large.buffer, short.buffer, *tall.epilogue_buffers()]
        return Step(f"gemm_sm90_skinny_fp32_{tiling.width}", buffers, settings)

    return in_slices(product, slice_k, scratch, launch)


FAMILY = Family(Tiling, candidates, cost, steps, arrange)
