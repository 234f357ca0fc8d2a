"""The kernel and launch shape for a grayscale problem."""

from dataclasses import dataclass

import torch
import triton

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.problems.grayscale import GrayscaleProblem, Rows

_WORD_BYTES = 4
#: A program of the rows kernel stays in one row, so narrower rows leave most of its lanes idle.
_MIN_ROW_WIDTH = 64


@dataclass(frozen=True)
class Config:
    """A launch shape. Any config gives the same bits."""

    #: 32-bit words in a load, at most: 1, 2 or 4. With 0, elements are loaded one by one.
    words: int
    #: Lanes in a program. A lane converts the pixels that one load of each channel holds.
    block: int
    warps: int
    #: One of `hints.HINTS` each, for loads and for stores.
    loads: str = ""
    stores: str = ""


def widest_load(problem: GrayscaleProblem) -> int:
    """The most words that one load can hold, given the layout and the alignment."""
    rows = problem.rows
    if rows is None or rows.width < _MIN_ROW_WIDTH or problem.luma.precision != torch.float32:
        return 0
    return next((words for words in (4, 2, 1) if _fits(problem, rows, words)), 0)


def choose(problem: GrayscaleProblem, card: Card) -> Config:
    """The default config."""
    words, rows = widest_load(problem), problem.rows
    if words == 0 or rows is None:
        return Config(words=0, block=512, warps=4)
    # 16 bytes of each channel to a thread: fewer leave memory idle, more cost occupancy.
    block = min(512 // words, triton.next_power_of_2(rows.width // lane_pixels(problem, words)))
    return Config(words=words, block=block, warps=max(block * words // 128, 1))


def lane_pixels(problem: GrayscaleProblem, words: int) -> int:
    return words * _WORD_BYTES // problem.dtype.itemsize


def _fits(problem: GrayscaleProblem, rows: Rows, words: int) -> bool:
    """Whether a lane's result fits one store, and every row is aligned for its loads and stores."""
    store_bytes = lane_pixels(problem, words) * problem.out_dtype.itemsize
    strides = [*rows.lines.strides, *rows.frames.strides]
    if rows.planes > 1:
        strides.append(problem.channel_stride)
    return (
        store_bytes <= VECTOR_BYTES
        and problem.image_misalignment % (words * _WORD_BYTES) == 0
        and problem.out_misalignment % store_bytes == 0
        and all(stride % lane_pixels(problem, words) == 0 for stride in strides)
    )
