"""Maps one stage of a reduction onto threads. No choice here changes a bit of the result."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.core.plan import Buffer, Settings, Step
from pmpp.csrc.variants import REDUCE_LOADS
from pmpp.ops.reduce.stage import Stage, Strided, ceil_log2, count, side_by_side
from pmpp.problems.reduce import Kind

# These mirror `csrc/kernels/reduce`.
_MAX_LOG2_THREADS, _MAX_LOG2_LEAVES, _MAX_LOG2_LENGTH, _LOG2_WARP = 10, 20, 30, 5
MAX_THREAD_ROWS = 4

#: The smallest CTA. Smaller ones would spread few rows over more SMs, but take longer to launch.
_MIN_THREADS = 128
#: Leaves per thread when the card is full anyway, for one pass and for several. More leaves need
#: fewer exchanges among threads, while fewer keep a row in L1 for its next pass.
_LOG2_LEAVES = {"scalar": (2, 0), "along": (2, 1), "across": (3, 1), "spread": (2, 1)}
#: With this many threads per SM, the card counts as full.
_THREADS_PER_SM = 256
#: The longest rows of which a thread takes several at once: if rows lie side by side, and if not.
#: In the second case one row would have too few threads for coalesced accesses.
_MAX_SPREAD_LENGTHS = 16, 128
#: The bytes that a CTA reads in one piece from rows that lie side by side: if it can, and at least.
_LINE_BYTES, _LEAST_BYTES = 128, 64


def step(stage: Stage, kind: Kind, buffers: Sequence[Buffer], card: Card, more: Settings) -> Step:
    *outer, inner = stage.axes
    axes = [inner.every(1 << stage.log2_splits), *reversed(outer)]
    has_passes = kind.centre in ("mean", "max") or kind.term == "mean"
    access = _access(stage, axes, has_passes)
    stage, row_step, number_end = _with_several_rows(stage, access)

    loads = axes[0].size
    if access == "along":
        width = VECTOR_BYTES // stage.dtype.itemsize
        loads = ceil_div(loads + (0 if _is_aligned(stage, stage.rows, width) else width - 1), width)
    if outer:  # The inner axes are padded.
        loads = axes[-1].size << sum(ceil_log2(axis.size) for axis in axes[:-1])
    all_leaves = ceil_div(loads, REDUCE_LOADS[name_of(stage.dtype)][access])
    log2_lanes, log2_lane_stride = _lanes(stage, access, ceil_log2(all_leaves), has_passes, card)
    leaves = ceil_div(all_leaves, 1 << log2_lanes)
    is_unordered = kind.term == "mean" or "softmax" in kind.finish
    if outer or not is_unordered:
        leaves = 1 << ceil_log2(leaves)
    if leaves > 1 << _MAX_LOG2_LEAVES or max(loads, axes[0].size + 8) > 1 << _MAX_LOG2_LENGTH:
        raise Unsupported(f"a row of {count(axes)} elements is too long")

    threads = max(1 << (log2_lanes + log2_lane_stride), _MIN_THREADS)
    settings = {
        "blocks": ceil_div(count(stage.rows), threads >> log2_lanes),
        "threads": threads,
        "log2_lanes": log2_lanes,
        "log2_lane_stride": log2_lane_stride,
        "leaves": leaves,
        "chunks": 1,
        "pass": "all",
        **row_settings(stage.rows),
        "row_step": row_step[1:],
        "number_end": number_end,
        "sizes": [axis.size for axis in axes],
        "strides": [axis.x for axis in axes],
        "log2_splits": stage.log2_splits,
        "unsplit_size": inner.size,
        "out_stride": axes[0].out,
        "out_dtype": stage.out_dtype,
        "centre": kind.centre,
        "term": kind.term,
        "finish": kind.finish,
        "length": count(axes),
        "divisor": 1,
        "subtracts_correction": False,
        **more,
    }
    return Step(f"reduce_rows_{access}_{name_of(stage.dtype)}", buffers, settings)


def row_settings(rows: Sequence[Strided]) -> Settings:
    rows = rows or [Strided(1, 0, 0)]
    strides = [stride for axis in rows for stride in axis[1:]]
    return {"row_sizes": [axis.size for axis in rows], "row_strides": strides}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_aligned(stage: Stage, axes: Sequence[Strided], width: int) -> bool:
    """Whether every step along `axes` lands on the start of a vector of `width` elements."""
    is_start = stage.misalignment % (width * stage.dtype.itemsize) == 0
    return is_start and all(axis.x % width == 0 for axis in axes)


def _access(stage: Stage, axes: Sequence[Strided], has_passes: bool) -> str:
    """One of `Access` in reader.cuh. A softmax's vectors must also be vectors of its result."""
    width, inner, rows = VECTOR_BYTES // stage.dtype.itemsize, axes[0], stage.rows
    if len(axes) == 1 and inner.x == 1:
        # The ragged vectors at a row's ends are loaded by elements, which short rows do not repay.
        has_edges = inner.size % width or not _is_aligned(stage, rows, width)
        shifts = [axis._replace(x=axis.x - axis.out) for axis in rows]
        can_store = inner.out == 0 or (inner.out == 1 and _is_aligned(stage, shifts, width))
        if can_store and inner.size >= (32 if has_edges else 2) * width:
            return "along"
    is_one_leaf = count(axes) <= REDUCE_LOADS[name_of(stage.dtype)]["spread"]
    if rows and rows[0].x == 1 and rows[0].size >= 4 and not (is_one_leaf and has_passes):
        can_store = inner.out == 0 or rows[0].out == 1
        if can_store and _is_aligned(stage, [*rows[1:], *axes], 4):
            return "across"
    longest = _MAX_SPREAD_LENGTHS[side_by_side(stage) < 8 or inner.out == 1]
    return "spread" if rows and count(axes) <= longest else "scalar"


def _with_several_rows(stage: Stage, access: str) -> tuple[Stage, Strided, int]:
    """With the first row of each thread only; the step to its next, and where that axis ends."""
    rows, several = list(stage.rows), MAX_THREAD_ROWS if access in ("across", "spread") else 1
    if access != "across" and stage.axes[-1].out > 1 and (access == "scalar" or rows[0].x > 1):
        # A softmax's result runs along a kept axis. Scattered loads cost less than such stores.
        rows.sort(key=lambda axis: axis.out)
    if several == 1:
        return replace(stage, rows=rows), Strided(1, 0, 0), 1
    # Rows that are adjacent in the result, and not in `x`, are stored as one vector.
    transposed = [at for at, axis in enumerate(rows) if at and axis.out == 1 and axis.size >= 4]
    if access == "across" or transposed:
        at = 0 if access == "across" else transposed[0]
        row_step = rows[at]._replace(number=1)
        rows[at], end = row_step.every(several), row_step.size
    elif (
        stage.axes[-1].out == 1
        and rows[0].out > min(axis.out for axis in rows)
        and rows[0].size >= 32
    ):
        # A warp takes a patch of the fastest rows of `x` and of the result, and so coalesces both.
        first, *rest = rows[0]._replace(number=1), *sorted(rows[1:], key=lambda axis: axis.out)
        rows = [first._replace(size=4), *rest, first.every(4 * several)]
        row_step, end = first.every(4), first.size
    else:  # The longest axis is cut in quarters, so that neighbouring threads stay neighbours.
        at = max(range(len(rows)), key=lambda at: rows[at].size)
        end, quarter = rows[at].size, ceil_div(rows[at].size, several)
        rows[at] = rows[at]._replace(size=quarter, number=1)
        row_step = rows[at].every(quarter)
    return replace(stage, rows=rows), row_step, end


def _lanes(stage: Stage, access: str, levels: int, has_passes: bool, card: Card) -> tuple[int, int]:
    """The logarithms of a row's threads, which take the top `levels`, and of their distance."""
    rows, inner = count(stage.rows), stage.axes[-1]
    thread_bytes = stage.dtype.itemsize * (4 if access == "across" else 1)
    abreast = min(side_by_side(stage), _LINE_BYTES // thread_bytes)
    # Few rows are spread over more SMs.
    abreast = min(abreast, max(rows // card.num_sms, _LEAST_BYTES // thread_bytes))
    log2_stride, to_coalesce = ceil_log2(abreast), _LOG2_WARP if access == "scalar" else 3
    if inner.out > 1 and access != "across":
        log2_stride = max(log2_stride, ceil_log2(min(rows, 8)))
    elif inner.out == 1:
        log2_stride = min(log2_stride, 2)
    if access == "across" or (log2_stride >= 3 and side_by_side(stage) > 1):
        to_coalesce = 0
    to_fill = ceil_log2(ceil_div(_THREADS_PER_SM * card.num_sms, rows))
    to_share = levels - _LOG2_LEAVES[access][has_passes]
    wanted = max(to_share, to_fill, to_coalesce - log2_stride)
    log2_lanes = min(wanted, levels, _MAX_LOG2_THREADS - log2_stride)
    return log2_lanes, log2_stride
