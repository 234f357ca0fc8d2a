"""Chooses the tile of a grouped or gated product, from sizes alone: the host sees no offsets."""

import math
from dataclasses import replace

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems.grouped import GroupedProblem
from pmpp.triton_ops.matmul import configs as matmul
from pmpp.triton_ops.matmul.configs import LOAD_COST, TILE_COST, Config
from pmpp.triton_ops.tma import has_tma

#: For 16-bit operands.
_CONFIGS = (
    Config(128, 256, 64, warps=8, stages=4, store_n=64),
    Config(128, 128, 64, warps=8, stages=5),
    Config(64, 128, 128, warps=4, stages=4),
    Config(64, 64, 128, warps=4, stages=5),
    Config(16, 64, 128, warps=4, stages=5, ctas_per_sm=2),
)
#: Here `block_n` is shared by the two weights. With two dots, overlapping would make ptxas wait
#: for each wgmma before it issues the next.
_GATED_CONFIGS = tuple(
    replace(each, overlap=False)
    for each in (
        _CONFIGS[0],
        Config(128, 128, 64, warps=4, stages=3, ctas_per_sm=2, store_n=64),
        *_CONFIGS[2:],
    )
)
#: A gated tile's prologue and epilogue as a length of K, unless a second CTA on the SM hides them.
_GATED_TILE_COST = 480
#: For groups along K. Two or more of this tile fit an SM, so one CTA's epilogue overlaps another's
#: main loop. That pays while the mean length of a group is under `_LONG_GROUP`.
_SHORT_K_CONFIG, _LONG_GROUP = Config(128, 128, 32, warps=4, stages=4, store_n=64), 1024
_SMALL_CONFIG = Config(64, 64, 64, warps=4, stages=4)


def _candidates(problem: GroupedProblem, card: Card, vectorized: bool) -> list[Config]:
    method = matmul.method_of(problem)
    if method == "half":
        found = matmul.fit_to_card(
            problem, card, _GATED_CONFIGS if problem.up else _CONFIGS, vectorized
        )
    else:
        found = matmul.candidates(problem, card, vectorized)
    # The larger bf16x3 tile has no room for a weight both in fp32 and split.
    found = found[-1:] if method == "bf16x3" else found
    return [x for x in found if matmul.can_sum(problem, card, x, problem.k)]


def choose(problem: GroupedProblem, card: Card, vectorized: bool) -> Config:
    def time(config: Config) -> float:
        tiles_n = ceil_div(problem.n * problem.weights, config.block_n)
        waves = math.ceil(problem.likely_row_tiles(config.block_m) * tiles_n / card.num_sms)
        area, edge = config.block_m * config.block_n, config.block_m + config.block_n
        overhead = TILE_COST if problem.up is None else _GATED_TILE_COST
        return (
            waves * max(area, LOAD_COST * edge) * (problem.k + overhead * (config.ctas_per_sm == 1))
        )

    return min(_candidates(problem, card, vectorized), key=time)


def choose_over_k(problem: GroupedProblem, card: Card) -> Config:
    if matmul.method_of(problem) != "half":
        return matmul.candidates(problem, card)[-1]
    # The large tile would spill where the operands pass through registers, as before Hopper.
    is_long = problem.k >= _LONG_GROUP * problem.groups and has_tma(card)
    config = _CONFIGS[0] if is_long else _SHORT_K_CONFIG
    is_narrow = min(problem.m, problem.n) <= _SMALL_CONFIG.block_m
    if is_narrow or matmul.tile_count(problem, config) < card.num_sms:
        config = _SMALL_CONFIG
    return matmul.fit_to_card(problem, card, [config], vectorized=True)[0]
