"""The kernel for small or thin fp32 products, whose warps share out the k_blocks of one tile.

It reads both operands in place, and splits them into bf16x3 as it goes.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.csrc.variants import GEMV_HEIGHTS
from pmpp.gemm.family import Family, overlapped
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import K_BLOCK, Product
from pmpp.gemm.split_k import in_slices, max_splits, slice_length
from pmpp.problems.matmul import RADIX

#: The rows and columns of one mma.sync.
MMA_M, MMA_N = 16, 8
#: The kernel adds k_blocks four at a time, and only the last of those may end a chunk. So the
#: workers together take a multiple of four, or fewer than three.
WORKERS = (1, 2, 4, 8, 12)
#: The warps whose registers fill an SM.
WARPS_PER_SM = 20


class Tiling(NamedTuple):
    height: int
    width: int
    #: The warps that multiply. Others add up their results in order.
    workers: int
    #: Whether a CTA adds up `RADIX` chunks itself.
    reduces_in_cta: bool = False
    splits: int = 1

    @property
    def k_blocks(self) -> int:
        """Those that a worker takes at once. A tile of 8 rows fills the mma.sync with two."""
        return MMA_M // self.height

    @property
    def shared_bytes(self) -> int:
        """Each worker has two stages, the components of `b`, and two sets of results."""
        columns = self.k_blocks * self.width
        return self.workers * (2 * (288 * MMA_M + 272 * columns) + 400 * columns + 512 * self.width)

    def ctas_per_sm(self, card: Card) -> int:
        warps = self.workers + ceil_div(self.height * self.width, 32)
        return min(card.shared_memory // self.shared_bytes, WARPS_PER_SM // warps)

    def slice_k(self, product: Product) -> int:
        return product.chunk * RADIX if self.reduces_in_cta else slice_length(product, self.splits)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    tall = product.tall()
    for height, workers in itertools.product(GEMV_HEIGHTS, WORKERS):
        tiling = Tiling(height, min(tall.n, MMA_N * height // MMA_M), workers)
        if not (ctas_per_sm := tiling.ctas_per_sm(card)):
            continue
        yield tiling
        if product.k > product.chunk:
            yield tiling._replace(reduces_in_cta=True)
        room = ctas_per_sm * card.num_sms // tall.tiles((height, tiling.width))
        if (splits := min(room, max_splits(product))) > 1:
            yield tiling._replace(splits=splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """Nanoseconds on the busiest SM, fitted to an H100's timings of 880 shapes."""
    tall, slice_k = product.tall(), min(tiling.slice_k(product), product.k)
    slices, loads = ceil_div(product.k, slice_k), ceil_div(slice_k, tiling.k_blocks * K_BLOCK)
    ctas = ceil_div(tall.tiles((tiling.height, tiling.width)) * slices, card.num_sms)
    resident = min(ctas, tiling.ctas_per_sm(card))
    load = 77 + 8 * tiling.k_blocks * tiling.width
    load += 33 if _vector(tall) == 1 else 7 * (reads_across_k(tall) and tiling.k_blocks == 1)
    # CTAs that share an SM fill the time in which one of them waits at its barrier.
    work = ctas * (loads * load + 105 * tiling.workers) * (1 + 0.14 / resident)
    latency = ceil_div(ctas, resident) * (550 + 6.6 * load * ceil_div(loads, tiling.workers))
    dram = product.operand_bytes / 3000
    return overlapped(2, work, latency, dram) + (1100 if slices > 1 else 0)


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    slice_k = tiling.slice_k(product)

    def launch(product: Product, slices: int) -> Step:
        tall = product.tall()
        settings = {
            **tall.epilogue_settings(),
            "batch": tall.batch,
            "a": tall.a.tensor_ref(tall.k),
            "b": tall.b.tensor_ref(tall.k),
            "k": tall.k,
            "slice_k": slice_k,
            "slices": slices,
            "chunk": tall.chunk,
            "swapped": tall is not product,
            "tile_n": ceil_div(tall.n, ceil_div(tall.n, tiling.width)),
            "workers": tiling.workers,
        }
        buffers = [tall.a.buffer, tall.b.buffer, *tall.epilogue_buffers()]
        kernel = f"gemm_gemv_fp32_{tiling.height}_{_vector(tall)}"
        return Step(kernel + "_transposed" * reads_across_k(tall), buffers, settings)

    return in_slices(product, slice_k, scratch, launch)


def reads_across_k(tall: Product) -> bool:
    """Whether the neighbours in memory of a value of `a` are in other rows."""
    return 0 < tall.a.row < tall.a.column


def _vector(tall: Product) -> int:
    """The values of `a` that a lane copies at once."""
    view, length = (tall.a.transposed(), tall.m) if reads_across_k(tall) else (tall.a, tall.k)
    return 4 if view.has_whole_vectors(length) else 1


FAMILY = Family(Tiling, candidates, cost, steps)
