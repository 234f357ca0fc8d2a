"""The configs that tuning may pick for grayscale. A pixel's arithmetic is the same in all."""

from collections.abc import Iterator

from pmpp.core.card import Card
from pmpp.problems.grayscale import GrayscaleProblem
from pmpp.triton_ops.grayscale.configs import Config, choose, widest_load
from pmpp.triton_ops.search import LOAD_HINTS, STORE_HINTS, traffic_class, varied

_WARPS = (1, 2, 4, 8)
#: Words of each channel to a thread: fewer leave memory idle, more spill registers.
_WORDS_PER_THREAD = (2, 4, 8)

VALUES = {
    "words": (0, 1, 2, 4),
    "block": tuple(1 << power for power in range(2, 12)),
    "warps": _WARPS,
    "loads": LOAD_HINTS,
    "stores": STORE_HINTS,
}

default = choose


def bucket(problem: GrayscaleProblem, card: Card) -> str:
    start, rows = choose(problem, card), problem.rows
    if start.words and rows:
        layout = "planar" if rows.step == 1 else f"interleaved{rows.step}"
        # Tells narrow rows, and those that take only short loads, from the rest.
        layout += f" {start.block}x{start.words}"
    else:
        layout = "strided"
    sizes = problem.dtype.itemsize, problem.out_dtype.itemsize
    moved = problem.pixels * (problem.channels * sizes[0] + sizes[1])
    return f"{layout} {8 * sizes[0]}-to-{8 * sizes[1]}-bit {traffic_class(moved)}"


def admits(problem: GrayscaleProblem, card: Card, config: Config) -> bool:
    per_thread = config.block * max(config.words, 1) // (32 * config.warps)
    # A thread must hold whole lanes, or their words would move between threads.
    is_whole = config.warps == 1 or config.block >= 32 * config.warps
    return (
        config.words <= widest_load(problem) and is_whole and per_thread <= max(_WORDS_PER_THREAD)
    )


def shapes(problem: GrayscaleProblem, card: Card) -> Iterator[Config]:
    widest = widest_load(problem)
    for words in (widest, widest // 2) if widest > 1 else (widest,):
        for warps in _WARPS[1:]:
            for per_thread in _WORDS_PER_THREAD:
                yield Config(words, 32 * warps * per_thread // max(words, 1), warps)


def details(problem: GrayscaleProblem, card: Card, config: Config) -> Iterator[Config]:
    return varied(config, loads=LOAD_HINTS, stores=STORE_HINTS)
