"""grayscale in Triton: choosing a kernel and its launch shape."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from pmpp.problems.card import Card
from pmpp.problems.geometry import VECTOR_BYTES, ceil_div
from pmpp.problems.grayscale import GrayscaleProblem, Rows

from .kernels import MARGIN, rows_kernel, strided_kernel

_WORD_BYTES = 4
#: A program of the rows kernel stays in one row, so narrower rows leave most of its lanes idle.
_NARROWEST_ROW = 64


@dataclass(frozen=True)
class Config:
    """A launch shape. Any config gives the same bits."""

    #: 32-bit words in a load, at most: 1, 2 or 4. With 0, elements are loaded one by one.
    words: int
    #: Lanes in a program. A lane converts the pixels that one load of each channel holds.
    block: int
    warps: int


def widest_load(problem: GrayscaleProblem) -> int:
    """The most words that one load can hold, given the layout and the alignment."""
    rows = problem.rows
    if rows is None or rows.width < _NARROWEST_ROW or problem.recipe.precision != torch.float32:
        return 0
    fitting = [words for words in (4, 2, 1) if _store_bytes(problem, words) <= VECTOR_BYTES]
    if not fitting:
        return 0
    return next((words for words in fitting if _aligned(problem, rows, words)), 1)


def choose(problem: GrayscaleProblem, card: Card) -> Config:
    """The default config."""
    words, rows = widest_load(problem), problem.rows
    if words == 0 or rows is None:
        return Config(words=0, block=512, warps=4)
    # 16 bytes of each channel to a thread: fewer leave memory idle, more cost occupancy.
    block = min(512 // words, triton.next_power_of_2(rows.width // _pixels(problem, words)))
    return Config(words=words, block=block, warps=max(block * words // 128, 1))


def prepare(
    problem: GrayscaleProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    """Returns `launch(out, image, **options)`; the options are already part of `problem`."""
    config = config or choose(problem, card)
    words, rows = min(config.words, widest_load(problem)), problem.rows
    if words and rows is not None:
        kernel = rows_kernel
        programs, arguments = _rows_arguments(problem, rows, words, config.block)
    else:
        kernel = strided_kernel
        programs, arguments = _strided_arguments(problem, config.block)

    recipe = problem.recipe
    real, integer = ("3d", "3q") if recipe.precision == torch.float64 else ("3f", "3i")
    weights = struct.unpack(integer, struct.pack(real, *recipe.weights))
    overlap = card.arch >= 90 and not triton.knobs.runtime.interpret
    arguments |= {
        "channel_stride": problem.channel_stride,
        "BGR": problem.bgr,
        "FLOOR_BIAS": recipe.floor_bias,
        "BLOCK": config.block,
        "OVERLAP": overlap,
        "num_warps": config.warps,
        "launch_pdl": overlap,
    }

    def launch(out: torch.Tensor, image: torch.Tensor, **_: object) -> None:
        kernel[(programs,)](image, out, *weights, **arguments)

    return launch


def _pixels(problem: GrayscaleProblem, words: int) -> int:
    return words * _WORD_BYTES // problem.dtype.itemsize


def _store_bytes(problem: GrayscaleProblem, words: int) -> int:
    return _pixels(problem, words) * problem.out_dtype.itemsize


def _aligned(problem: GrayscaleProblem, rows: Rows, words: int) -> bool:
    """Whether every row starts on a boundary of its accesses, in each plane and in `out`."""
    strides = [*rows.lines.strides, *rows.frames.strides]
    if rows.planes > 1:
        strides.append(problem.channel_stride)
    return (
        problem.image_misalignment % (words * _WORD_BYTES) == 0
        and problem.out_misalignment % _store_bytes(problem, words) == 0
        and all(stride % _pixels(problem, words) == 0 for stride in strides)
    )


def _rows_arguments(
    problem: GrayscaleProblem, rows: Rows, words: int, block: int
) -> tuple[int, dict[str, Any]]:
    pixels = _pixels(problem, words)
    shifted = not _aligned(problem, rows, words)
    if shifted:
        tail = MARGIN.value
    elif rows.step > problem.channels:
        tail = 1  # Three channels cut from four: the last pixel's fourth may not exist.
    else:
        tail = 0 if rows.width % pixels else None
    chunks = ceil_div(rows.width // pixels, block)
    return chunks * rows.total, {
        "width": rows.width,
        "chunks": chunks,
        "lines": rows.lines.size,
        "image_line_stride": rows.lines.strides[1],
        "image_frame_stride": rows.frames.strides[1],
        "out_line_stride": rows.lines.strides[0],
        "out_frame_stride": rows.frames.strides[0],
        "PLANES": rows.planes,
        "STEP": rows.step,
        "MANY_ROWS": rows.total > 1,
        "SHIFTED": shifted,
        "TAIL": tail,
        "WORDS": words,
    }


def _strided_arguments(problem: GrayscaleProblem, block: int) -> tuple[int, dict[str, Any]]:
    programs = ceil_div(problem.pixels, block)
    return programs, {
        "pixels": problem.pixels,
        "sizes": tuple(axis.size for axis in problem.axes),
        "image_strides": tuple(axis.strides[1] for axis in problem.axes),
        "out_strides": tuple(axis.strides[0] for axis in problem.axes),
        "COLOURS": min(problem.channels, 3),
        "PRECISION": tl.float64 if problem.recipe.precision == torch.float64 else tl.float32,
        "INDEX": tl.int32 if programs * block <= 2**31 else tl.int64,
    }
