"""Turns a grayscale problem into a launch of one of the kernels."""

import struct
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems.grayscale import GrayscaleProblem, Rows
from pmpp.triton_ops.grayscale.configs import Config, choose, lane_pixels, widest_load
from pmpp.triton_ops.grayscale.kernels import rows_kernel, strided_kernel
from pmpp.triton_ops.hints import HINTS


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

    luma = problem.luma
    real, integer = ("3d", "3q") if luma.precision == torch.float64 else ("3f", "3i")
    weights = struct.unpack(integer, struct.pack(real, *luma.weights))
    pdl = card.arch >= 90 and not triton.knobs.runtime.interpret
    arguments |= {
        "channel_stride": problem.channel_stride,
        "BGR": problem.bgr,
        "FLOOR_BIAS": luma.floor_bias,
        "BLOCK": config.block,
        "LOADS": HINTS.index(config.loads),
        "STORES": HINTS.index(config.stores),
        "PDL": pdl,
        "num_warps": config.warps,
        "launch_pdl": pdl,
        "enable_fp_fusion": False,
    }

    def launch(out: torch.Tensor, image: torch.Tensor, **_: object) -> None:
        kernel[(programs,)](image, out, *weights, **arguments)

    return launch


def _rows_arguments(
    problem: GrayscaleProblem, rows: Rows, words: int, block: int
) -> tuple[int, dict[str, Any]]:
    pixels = lane_pixels(problem, words)
    tail = 0 if rows.width % pixels else None
    if rows.step > problem.channels:
        tail = 1  # Three channels cut from four: the last pixel's fourth may not exist.
    row_blocks = ceil_div(rows.width // pixels, block)
    return row_blocks * rows.total, {
        "width": rows.width,
        "row_blocks": row_blocks,
        "lines": rows.lines.size,
        "image_line_stride": rows.lines.strides[1],
        "image_frame_stride": rows.frames.strides[1],
        "out_line_stride": rows.lines.strides[0],
        "out_frame_stride": rows.frames.strides[0],
        "PLANES": rows.planes,
        "STEP": rows.step,
        "MANY_ROWS": rows.total > 1,
        "TAIL": tail,
        "WORDS": words,
    }


def _strided_arguments(problem: GrayscaleProblem, block: int) -> tuple[int, dict[str, Any]]:
    axes, programs = problem.axes, ceil_div(problem.pixels, block)
    return programs, {
        "pixels": problem.pixels,
        "sizes": tuple(axis.size for axis in axes),
        "image_strides": tuple(axis.strides[1] for axis in axes),
        "out_strides": tuple(axis.strides[0] for axis in axes),
        "COLOURS": min(problem.channels, 3),
        "PRECISION": tl.float64 if problem.luma.precision == torch.float64 else tl.float32,
        "INDEX": tl.int32 if programs * block <= 2**31 else tl.int64,
    }
