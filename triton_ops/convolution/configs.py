"""The implicit GEMM's tile. It follows the sizes, and changes no bit."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div


class Config(NamedTuple):
    #: Pixels.
    block_m: int
    #: Filters.
    block_n: int
    #: For 16-bit operands. fp32 takes half as many.
    block_k: int
    warps: int
    stages: int
    #: Whether the filters are the left operand, of which tensor cores take 64 rows at a time.
    swap: bool = True
    #: Whether one CTA on each SM walks the tiles.
    persistent: bool = False

    @property
    def shared_bytes(self) -> int:
        return (self.block_m + self.block_n) * self.block_k * 2 * self.stages


POINTER_CONFIGS = (
    Config(128, 256, 64, warps=8, stages=4, swap=False),
    Config(128, 128, 64, warps=8, stages=3, swap=False),
    Config(128, 128, 32, warps=4, stages=3, swap=False),
    Config(128, 64, 64, warps=4, stages=3),
    Config(64, 64, 128, warps=4, stages=3),
    Config(16, 64, 256, warps=4, stages=4),
)
TMA_CONFIGS = (
    Config(256, 128, 64, warps=8, stages=3, persistent=True),
    Config(256, 64, 64, warps=4, stages=4, persistent=True),
    Config(128, 64, 64, warps=4, stages=3),
    Config(128, 64, 128, warps=4, stages=4),
    Config(64, 64, 128, warps=4, stages=6),
    Config(16, 64, 256, warps=4, stages=4),
)
#: For fp32 without TF32.
FMA_CONFIG = Config(64, 64, 32, warps=4, stages=2, swap=False)

#: Times are in multiply-adds of an SM, on an H200. These are the times to load one element, and
#: of the barriers in a step over K.
_LOAD_COST, _STEP_COST = 70, 150_000
#: The share of their peak that the tensor cores reach.
_EFFICIENCY = 0.87
#: A step takes at least this long, and a tile's prologue and epilogue as long as this many
#: steps. Other CTAs on the SM hide both.
_STEP_LATENCY, _TILE_STEPS = 1_300_000, 5


def choose(
    configs: Iterable[Config], card: Card, work: Callable[[Config], tuple[int, int]]
) -> Config:
    """`work(config)` gives the number of tiles, and the steps over K in each."""

    def cost(config: Config) -> float:
        m, n, k = config[:3]
        tiles, steps = work(config)
        waves = ceil_div(tiles, card.num_sms)
        step = k * max(m * n / _EFFICIENCY, _LOAD_COST * (m + n)) + _STEP_COST
        together = min(card.shared_memory // config.shared_bytes, 3)
        alone = (steps + (1 if config.persistent else _TILE_STEPS)) * max(step, _STEP_LATENCY)
        return max(waves * (steps + 1) * step, ceil_div(waves, together) * alone)

    return min((each for each in configs if each.shared_bytes <= card.shared_memory), key=cost)


@functools.lru_cache(4096)
def box_of(extent: tuple[int, ...], pixels: int, least_width: int) -> tuple[int, tuple[int, ...]]:
    """The fewest boxes of `pixels` that cover `extent`, and their sides, the longest row first."""
    if len(extent) == 1:
        return ceil_div(extent[0], pixels), (pixels,)
    found = []
    for side in (pixels >> shift for shift in range(pixels.bit_length())):
        if side >= min(least_width, pixels):
            count, box = box_of(extent[:-1], pixels // side, 1)
            found.append((count * ceil_div(extent[-1], side), (*box, side)))
    return min(found, key=lambda each: each[0])
