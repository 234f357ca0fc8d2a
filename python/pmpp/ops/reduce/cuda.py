"""Plans the reductions' launches. No choice here changes a bit of the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.problems.reduce import (
    ELEMENTWISE,
    KINDS,
    MAX_FIXED_POINT_MEAN,
    MAX_FIXED_POINT_SOFTMAX,
    Kind,
    ReduceProblem,
)

#: The most axes that may be kept. The kernels take one more, for the splits of a row.
MAX_RANK = 6

# These mirror `csrc/kernels/reduce`.
_MAX_LOG2_THREADS, _MAX_LOG2_LEAVES, _LOG2_WARP = 10, 23, 5
_LOG2_VECTOR_LOADS, _LOG2_SCALAR_LOADS = 2, 3
_SEGMENT = 256

#: The smallest CTA. Smaller ones would spread few rows over more SMs, but take longer to launch.
_MIN_THREADS = 128
#: Leaves per thread when the card is full anyway. More leaves need fewer exchanges among threads,
#: while fewer keep a row in L1 for its second pass.
_LOG2_LEAVES = {"one pass": 2, "two passes": 0}
#: Beyond this many elements per CTA, splitting the rows repays its extra launches. A warp of the
#: longest means in fixed point stays within it, so they are never split.
_MAX_CTA_ELEMENTS = 1 << 18
#: With this many threads per SM, the card counts as full.
_THREADS_PER_SM = 1024


class _Rows(NamedTuple):
    """An axis that is kept, and its strides."""

    size: int
    x: int
    out: int
    centre: int = 0
    split: int = 0


def plan(problem: ReduceProblem, card: Card) -> Plan:
    if len(problem.rows) > MAX_RANK:
        raise Unsupported(f"x keeps {len(problem.rows)} axes that do not merge, over {MAX_RANK}")
    rows = [_Rows(size, *strides) for size, strides in problem.rows]
    if problem.kind == "cumsum":
        return Plan([_scan(problem, rows, card)])
    if log2_splits := _log2_splits(problem, rows, card):
        return _split_plan(problem, log2_splits, card)
    kind, x = KINDS[problem.kind], Buffer("x")
    if problem.kind in ELEMENTWISE and problem.length <= MAX_FIXED_POINT_SOFTMAX:
        kind = kind._replace(term="fixed_point_exp")
    if problem.kind == "mean" and problem.length <= MAX_FIXED_POINT_MEAN:
        kind = kind._replace(term="fixed_point")
    settings = {**_initial_settings(problem), **_final_settings(problem, kind)}
    return Plan([_reduce(problem, rows, kind, (x, Buffer("out"), x), card, settings)])


def _ceil_log2(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return max(count - 1, 0).bit_length()


def _count(rows: Sequence[_Rows]) -> int:
    return math.prod(axis.size for axis in rows)


def _log2_lane_stride(rows: Sequence[_Rows], stride: int) -> int:
    """Neighbouring threads take neighbouring rows if those are closer than a row's elements."""
    return min(_ceil_log2(rows[0].size), _LOG2_WARP) if rows and 0 < rows[0].x < stride else 0


def _log2_splits(problem: ReduceProblem, rows: Sequence[_Rows], card: Card) -> int:
    """A few long rows are split by interleaving, so that each split is a subtree of the sum."""
    lane_stride = 1 << _log2_lane_stride(rows, problem.x_stride)
    if problem.kind in ELEMENTWISE or problem.length * lane_stride <= _MAX_CTA_ELEMENTS:
        return 0
    if _count(rows) >= lane_stride * card.num_sms:
        return 0
    # Aim for two CTAs of 32 splits on each SM.
    wanted = _ceil_log2(ceil_div(2 * 32 * card.num_sms, _count(rows)))
    return min(max(wanted, _LOG2_WARP * (lane_stride == 1)), _ceil_log2(problem.length) - 7)


def _initial_settings(problem: ReduceProblem) -> Settings:
    """The settings of a launch that reads `x`."""
    kind = KINDS[problem.kind]
    return {
        "subtracts_first": kind.centre == "mean",
        "zeroes_infinite_centre": kind.finish == "log",
    }


def _final_settings(problem: ReduceProblem, kind: Kind) -> Settings:
    """The settings of the launch that gives a row's result."""
    return {
        "divisor": problem.length if kind.averages else 1,
        "subtracts_correction": kind.centre == "mean",
        "zeroes_infinite_centre": kind.finish == "log",
    }


def _split_plan(problem: ReduceProblem, log2_splits: int, card: Card) -> Plan:
    """Two launches for each pass: one reduces the splits, and the other their partial results."""
    splits, count = 1 << log2_splits, 1
    split_rows, partial_rows = [_Rows(splits, problem.x_stride, 1, split=1)], []
    for size, (x, out) in problem.rows:
        split_rows.append(_Rows(size, x, count * splits, centre=count))
        partial_rows.append(_Rows(size, count * splits, out, centre=count))
        count = count * size
    split_rows.sort(key=lambda axis: axis.x)
    partials, centres = Buffer("scratch"), Buffer("scratch", 4 * count * splits)
    first = replace(problem, out_dtype=torch.float32, x_stride=problem.x_stride * splits)
    second = replace(problem, dtype=torch.float32, length=splits, x_stride=1, misalignment=0)
    initial = {**_initial_settings(problem), "log2_splits": log2_splits}

    def one_pass(kind: Kind, out: Buffer, final: Settings) -> list[Step]:
        rows, result = partial_rows, second
        if out == centres:
            rows = [axis._replace(out=axis.centre) for axis in rows]
            result = replace(second, out_dtype=torch.float32)
        unfinished = kind._replace(finish="none")
        of_partials = kind._replace(term="max" if kind.term == "max" else "value")
        return [
            _reduce(first, split_rows, unfinished, (Buffer("x"), partials, centres), card, initial),
            _reduce(result, rows, of_partials, (partials, out, centres), card, final),
        ]

    kind, steps = KINDS[problem.kind], []
    final = _final_settings(problem, kind)
    if kind.centre != "none":
        term, divisor = ("max", 1) if kind.centre == "max" else ("value", problem.length)
        steps = one_pass(Kind("none", term, "none"), centres, {"divisor": divisor})
        kind = kind._replace(centre="given")
    return Plan([*steps, *one_pass(kind, Buffer("out"), final)], scratch=4 * count * (splits + 1))


def _reduce(
    problem: ReduceProblem,
    rows: Sequence[_Rows],
    kind: Kind,
    buffers: Sequence[Buffer],
    card: Card,
    more: Settings,
) -> Step:
    width = VECTOR_BYTES // problem.dtype.itemsize
    length = ceil_div(problem.length, math.prod(axis.size for axis in rows if axis.split))
    is_vector = problem.x_stride == 1 and length >= 4 * width
    if is_vector:
        is_aligned = problem.misalignment == 0 and all(axis.x % width == 0 for axis in rows)
        loads = ceil_div(length if is_aligned else length + width - 1, width)
    else:
        loads = length
    # The tree has this many levels above a thread's leaf. Threads take the top ones.
    levels = max(_ceil_log2(loads) - (_LOG2_VECTOR_LOADS if is_vector else _LOG2_SCALAR_LOADS), 0)
    log2_lane_stride = _log2_lane_stride(rows, problem.x_stride)
    log2_leaves = _LOG2_LEAVES["two passes" if kind.centre in ("mean", "max") else "one pass"]
    to_fill = _ceil_log2(ceil_div(_THREADS_PER_SM * card.num_sms, _count(rows)))
    to_coalesce = 0 if log2_lane_stride else 3
    wanted = max(levels - log2_leaves, to_fill, to_coalesce)
    log2_lanes = min(wanted, levels, _MAX_LOG2_THREADS - log2_lane_stride)
    if levels - log2_lanes > _MAX_LOG2_LEAVES:
        raise Unsupported(f"a row of {problem.length} elements is too long")
    threads = max(1 << (log2_lanes + log2_lane_stride), _MIN_THREADS)
    settings = {
        **_layout(problem, rows, threads, threads >> log2_lanes),
        "log2_lanes": log2_lanes,
        "log2_lane_stride": log2_lane_stride,
        "log2_leaves": levels - log2_lanes,
        "centre": kind.centre,
        "term": kind.term,
        "finish": kind.finish,
        "log2_splits": 0,
        "divisor": 1,
        "subtracts_first": False,
        "subtracts_correction": False,
        "zeroes_infinite_centre": False,
        **more,
    }
    access = "vector" if is_vector else "scalar"
    return Step(f"reduce_rows_{access}_{_name(problem.dtype)}", buffers, settings)


def _scan(problem: ReduceProblem, rows: Sequence[_Rows], card: Card) -> Step:
    to_fill = _ceil_log2(ceil_div(_THREADS_PER_SM // 32 * card.num_sms, _count(rows)))
    log2_segments = _ceil_log2(ceil_div(problem.length, _SEGMENT))
    log2_warps = min(to_fill, log2_segments, _MAX_LOG2_THREADS - _LOG2_WARP)
    threads = max(32 << log2_warps, 2 * _MIN_THREADS)
    settings = _layout(problem, rows, threads, threads // 32 >> log2_warps)
    buffers = (Buffer("x"), Buffer("out"))
    return Step(
        f"reduce_scan_{_name(problem.dtype)}", buffers, {**settings, "log2_warps": log2_warps}
    )


def _layout(
    problem: ReduceProblem, rows: Sequence[_Rows], threads: int, rows_per_cta: int
) -> Settings:
    sizes, x, out, centre, split = zip(*(rows or [_Rows(1, 0, 0)]), strict=True)
    return {
        "blocks": ceil_div(_count(rows), rows_per_cta),
        "threads": threads,
        "sizes": sizes,
        "x_strides": x,
        "out_strides": out,
        "centre_strides": centre,
        "split_strides": split,
        "length": problem.length,
        "x_stride": problem.x_stride,
        "out_stride": problem.out_stride,
        "out_dtype": problem.out_dtype,
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
