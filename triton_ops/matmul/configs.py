"""Chooses the arithmetic, the tile and the split of K. All of it is pure: nothing is timed."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div, round_up, size_class
from pmpp.problems.matmul import RADIX, MatmulProblem, Matrices, batch_class
from pmpp.triton_ops.tma import has_tma


@dataclass(frozen=True)
class Config:
    """The kernel's tiling. No field changes a result's bits. Tuning tables store the names."""

    block_m: int
    #: A power of two, or three times one, which runs as two dots side by side.
    block_n: int
    block_k: int
    warps: int
    stages: int
    #: The size of the persistent grid.
    ctas_per_sm: int = 1
    #: Columns that the epilogue handles at a time: fewer need less shared memory but more waits.
    store_n: int = 128
    #: The rows of tiles in a raster group, which keeps the operands of one wave in L2.
    group_m: int = 8
    #: Whether the next tile's loads start before this tile's epilogue.
    overlap: bool = True
    #: Whether to use TMA where the card and the operands allow it.
    tma: bool = True
    #: One of `hints.HINTS` each, for the loads and stores that TMA does not do.
    loads: str = ""
    stores: str = ""


#: Up to this K, a chain of fp32 FMAs is at least as accurate as tensor cores, which truncate.
_FMA_MAX_K = 128
#: Split-K slices are multiples of this. Every `block_k` divides it, so all configs cut K alike.
_SLICE_STEP = 256

_CONFIGS = {
    "half": (
        Config(128, 256, 64, warps=8, stages=4),
        # With two dots, overlapping makes ptxas wait for each wgmma before it issues the next.
        Config(256, 192, 64, warps=8, stages=3, store_n=64, overlap=False),
        Config(128, 192, 64, warps=8, stages=5, store_n=64, overlap=False),
        Config(128, 128, 64, warps=8, stages=5),
        Config(64, 128, 128, warps=4, stages=4),
        Config(64, 64, 128, warps=4, stages=5),
        Config(64, 32, 256, warps=4, stages=4, overlap=False),
        Config(16, 64, 256, warps=4, stages=5),
        Config(16, 32, 256, warps=4, stages=5, tma=False),
    ),
    "tf32": (
        Config(128, 256, 32, warps=8, stages=4),
        Config(64, 64, 64, warps=4, stages=4),
    ),
    "fma": (Config(64, 64, 16, warps=4, stages=2, ctas_per_sm=4, overlap=False, tma=False),),
}
#: For the bf16x3 split of fp32, by `bf16x3_block_k`.
_BF16X3_CONFIGS = {
    64: (
        Config(128, 128, 64, warps=8, stages=2, store_n=32, overlap=False),
        Config(64, 64, 64, warps=4, stages=4, overlap=False),
    ),
    32: (
        Config(128, 128, 32, warps=8, stages=4, overlap=False),
        Config(64, 64, 32, warps=4, stages=3, ctas_per_sm=2, overlap=False),
    ),
}
#: Bytes of shared memory per operand element.
_ELEMENT_BYTES = {"half": 2, "tf32": 4, "bf16x3": 6, "fma": 4}

#: The multiply-adds that an SM does while it loads one element. This rules out small tiles.
LOAD_COST = 80
#: A tile of two dots reads `a` from shared memory twice, and is slower by this factor.
_TWO_DOT_COST = 1.1
#: The time of a tile's prologue and epilogue, as a length of K.
TILE_COST = 128
#: Split-K's second launch, and each partial sum it writes and reads, in multiply-adds.
_REDUCE_COST, _PARTIAL_COST = 2e6, 8
#: Scalar loads need an address for each element, so large tiles would spill. They are not pipelined
#: either, so several CTAs share an SM to hide their latency.
_SCALAR_MAX_AREA, _SCALAR_BLOCK_K, _SCALAR_CTAS_PER_SM = 64 * 64, 64, 4
#: Only Hopper, whose tensor cores read both operands from shared memory, has the registers for a
#: larger tile than this.
_PORTABLE_MAX_AREA = 128 * 256
#: Tiles of fewer rows use slower instructions, so they serve only products of fewer rows.
_FULL_RATE_ROWS = 64
#: The largest tile with the registers for a second accumulator, which the in-CTA reduction of K's
#: chunks needs. For bf16x3 it is half of this.
_IN_CTA_MAX_AREA = 128 * 128
#: Hopper reads 16-bit operands from shared memory, which leaves more registers for accumulators.
_HOPPER_IN_CTA_MAX_AREA = 128 * 192


def method_of(problem: MatmulProblem) -> str:
    """The arithmetic. It must not depend on M, or a row's bits would."""
    if problem.a.dtype != torch.float32:
        return "half"
    if problem.k <= _FMA_MAX_K:
        return "fma"
    return "tf32" if problem.uses_tf32 else "bf16x3"


def bf16x3_block_k(card: Card) -> int:
    """bf16x3 rounds once per K block, so the block must never vary on one card.

    The longer one is faster, but its stages fit only Hopper's shared memory.
    """
    return 64 if card.arch // 10 == 9 else 32


def levels_of(length: int, chunk: int) -> int:
    """The height of the tree that adds up the chunks of `length` terms."""
    return 1 + levels_of(length, chunk * RADIX) if length > chunk else 0


def can_sum(problem: MatmulProblem, card: Card, config: Config, length: int) -> bool:
    """Whether one CTA can sum `length` terms. Several chunks of K need a second accumulator."""
    if length <= problem.chunk:
        return True
    area = config.block_m * config.block_n
    if method_of(problem) == "half" and card.arch // 10 == 9:
        return area <= _HOPPER_IN_CTA_MAX_AREA
    return area * (2 if method_of(problem) == "bf16x3" else 1) <= _IN_CTA_MAX_AREA


def shared_memory(problem: MatmulProblem, card: Card, config: Config) -> int:
    """A bound on the bytes that the matmul kernel needs."""
    stage = (config.block_m + config.block_n) * config.block_k * _ELEMENT_BYTES[method_of(problem)]
    # Every tensor that the epilogue moves changes layout through shared memory, but only the
    # result's buffer stays live while another is in use.
    addends = [x for x in (problem.bias, problem.residual) if x is not None]
    result = (
        problem.out.dtype.itemsize if problem.batch_invariant and problem.k <= problem.chunk else 4
    )
    staged = result + max((x.dtype.itemsize for x in addends if x.row_stride), default=0)
    barriers_and_rows = 2048
    subtile = config.block_m * min(config.store_n, config.block_n)
    if not has_tma(card):
        # One stage is held in registers, and the epilogue reuses the others' memory.
        return max((config.stages - 1) * stage, subtile * staged) + barriers_and_rows
    # With tensor memory, Triton spreads the chained dots of bf16x3 over further stages.
    chained = 3 if card.arch // 10 in (10, 11) and method_of(problem) == "bf16x3" else 0
    return (config.stages + chained) * stage + subtile * staged + barriers_and_rows


def candidates(problem: MatmulProblem, card: Card, vectorized: bool = True) -> list[Config]:
    """The configs that `choose` picks from, each with as many stages as the card holds.

    `vectorized` says whether both operands can be read 16 bytes at a time.
    """
    method = method_of(problem)
    configs = _BF16X3_CONFIGS[bf16x3_block_k(card)] if method == "bf16x3" else _CONFIGS[method]
    return fit_to_card(problem, card, configs, vectorized)


def fit_to_card(
    problem: MatmulProblem, card: Card, configs: Iterable[Config], vectorized: bool
) -> list[Config]:
    """Those of `configs` whose tile the card can hold, each cut down until it does."""
    found: list[Config] = []
    for config in configs:
        area = config.block_m * config.block_n
        if not vectorized:
            if area > _SCALAR_MAX_AREA:
                continue
            block_k = min(config.block_k, _SCALAR_BLOCK_K)
            config = replace(config, block_k=block_k, ctas_per_sm=_SCALAR_CTAS_PER_SM)
        if card.arch // 10 != 9:
            if area > _PORTABLE_MAX_AREA:
                continue
            # Overlapping takes registers or tensor memory, and is tuned only for Hopper.
            config = replace(config, overlap=False)
        for stages, store_n in product(range(config.stages, 1, -1), (config.store_n, 64, 32)):
            smaller = replace(config, stages=stages, store_n=store_n)
            if shared_memory(problem, card, smaller) <= card.shared_memory:
                found.append(smaller)
                break
    return found


def tile_count(problem: MatmulProblem, config: Config) -> int:
    per_matrix = ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)
    return per_matrix * math.prod(problem.batch)


def choose(problem: MatmulProblem, card: Card, vectorized: bool = True) -> tuple[Config, int]:
    """The cheapest config, and the length of its split-K slices, which may be all of K.

    Sizes are rounded to their classes, so that a new size usually finds a cached choice.
    """
    m, n, k = map(size_class, (problem.m, problem.n, problem.k))
    rounded = replace(problem, m=m, n=n, k=k, batch=tuple(map(batch_class, problem.batch)))
    return _cheapest(rounded, card, vectorized)


@functools.lru_cache(maxsize=4096)
def _cheapest(problem: MatmulProblem, card: Card, vectorized: bool) -> tuple[Config, int]:
    options = []
    for config in candidates(problem, card, vectorized):
        if config.block_m < _FULL_RATE_ROWS <= problem.m:
            continue
        splits = card.num_sms // tile_count(problem, config)
        is_small = config.block_m * config.block_n <= _SCALAR_MAX_AREA
        if is_small and splits and problem.k <= config.block_k:
            # A program that loads once would only wait for its descriptors.
            config = replace(config, tma=False)
        options += [(config, slice_k) for slice_k in _slice_lengths(problem, card, config, splits)]
    return min(options, key=lambda option: modelled_time(problem, card, *option))


def _slice_lengths(
    problem: MatmulProblem, card: Card, config: Config, splits: int
) -> Iterator[int]:
    """All of K; one chunk; and without batch invariance, K cut into `splits` slices."""
    whole = round_up(max(problem.k, 1), _SLICE_STEP)
    if can_sum(problem, card, config, problem.k):
        yield whole
    shorter = [problem.chunk]
    if splits > 1 and not problem.batch_invariant:
        shorter.append(round_up(ceil_div(whole, splits), _SLICE_STEP))
    for slice_k in shorter:
        if slice_k < problem.k and slice_k <= problem.chunk and _partials_fit(problem, slice_k):
            yield slice_k


def _partials_fit(problem: MatmulProblem, slice_k: int) -> bool:
    """Whether the partial sums, with all levels above them, take less memory than the operands."""

    def matrices(layout: Matrices) -> int:
        steps = zip(problem.batch, layout.batch_strides, strict=True)
        return math.prod(size for size, stride in steps if stride)

    rows = matrices(problem.a) * problem.m + matrices(problem.b) * problem.n
    partials = ceil_div(problem.k, slice_k) * math.prod(problem.batch) * problem.m * problem.n
    return 5 * partials <= rows * problem.k * problem.a.dtype.itemsize


def modelled_time(problem: MatmulProblem, card: Card, config: Config, slice_k: int) -> float:
    """Time on the busiest SM, in multiply-adds."""
    splits = max(ceil_div(problem.k, slice_k), 1)
    waves = ceil_div(tile_count(problem, config) * splits, card.num_sms)
    area, edge = config.block_m * config.block_n, config.block_m + config.block_n
    # There are six products for every three bf16 components that are loaded.
    load = LOAD_COST / 2 if method_of(problem) == "bf16x3" else LOAD_COST
    cost = waves * max(area, load * edge) * (min(slice_k, problem.k) + TILE_COST)
    if splits > 1:
        partials = splits * problem.m * problem.n * math.prod(problem.batch)
        return cost + _REDUCE_COST + _PARTIAL_COST * partials
    return cost * (_TWO_DOT_COST if config.block_n % 3 == 0 else 1)
