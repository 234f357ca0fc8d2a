"""Chooses among vadd's CUDA kernels, and their launch shapes."""

import math
from collections.abc import Sequence

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, Axis, ceil_div
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.core.tiles import MIN_FILLED, percent_filled, tile_shape
from pmpp.problems.vadd import VaddProblem, scalar_bits

#: The fragments per thread that each kernel is compiled for. One vector of each operand keeps
#: memory busy, so more pay only for scalar accesses, or to make a tile large.
FRAGMENTS = {
    "vadd_rows_aligned": 1,
    "vadd_rows_unaligned": 1,
    "vadd_rows_scalar": 4,
    "vadd_tiles": 4,
}

_THREADS_PER_SM = 2048
# The smallest plane that is tiled. In a narrower one, a tile would write partial 32-byte sectors.
# In a lower one, a transposed input's elements are so close that L1 does the transposing.
_MIN_PLANE_WIDTH, _MIN_PLANE_HEIGHT = 12, 6
# Casts from 8 bytes take many instructions, and only the largest tiles have the threads to hide
# them.
_MIN_CAST_SIDE = 256
# In a shorter row, the partial fragments at its ends cost more than vectorised accesses gain.
_MIN_UNALIGNED_BYTES = 128


def _is_mixed(problem: VaddProblem) -> bool:
    on_card = (each for each in problem.operands if not each.on_host)
    return any(each.negated or each.dtype != problem.dtype for each in on_card)


def _word_bytes(problem: VaddProblem) -> int:
    return max(problem.max_itemsize, 4) if _is_mixed(problem) else problem.max_itemsize


def _vector_size(problem: VaddProblem) -> int:
    return VECTOR_BYTES // _word_bytes(problem)


def _is_aligned(problem: VaddProblem, y_axis: int | None) -> bool:
    """Whether every operand is broadcast, or has aligned vectors along the row or `y_axis`."""
    size = _vector_size(problem)

    def is_aligned(operand: int) -> bool:
        along = y_axis if operand and y_axis and problem.is_transposed(operand, y_axis) else 0
        aligned = problem.is_aligned(operand, along, size) and problem.axes[along].size % size == 0
        return aligned or problem.axes[0].strides[operand] == 0

    return all(map(is_aligned, range(3)))


def _tile(problem: VaddProblem, y_axis: int, threads: int) -> tuple[int, int]:
    size, column_bytes = _vector_size(problem), max(threads, 128)
    elements = threads * FRAGMENTS["vadd_tiles"] * size
    aim = min(max(column_bytes // _word_bytes(problem), size), elements // size)
    return tile_shape(elements, aim, problem.axes[0].size, problem.axes[y_axis].size)


def _threads_per_tile(problem: VaddProblem, y_axis: int, is_large: bool) -> int | None:
    """None if the operands are misaligned, or the planes are too small for any tile."""
    sizes = problem.axes[0].size, problem.axes[y_axis].size
    if sizes[0] < _MIN_PLANE_WIDTH or sizes[1] < _MIN_PLANE_HEIGHT:
        return None
    has_wide_casts = _is_mixed(problem) and _word_bytes(problem) == 8
    if not _is_aligned(problem, y_axis) or (has_wide_casts and min(sizes) < _MIN_CAST_SIDE):
        return None
    # Larger tiles read longer runs; smaller ones spread a small problem over the card.
    choices = (256, 128, 64, 32) if is_large else (128, 64, 32)
    filled = {each: percent_filled(_tile(problem, y_axis, each), *sizes) for each in choices}
    best = max(choices, key=filled.__getitem__)
    return best if filled[best] >= MIN_FILLED else None


def _choose(problem: VaddProblem, card: Card) -> tuple[str, int]:
    """A kernel and its threads per CTA. Neither changes a result."""
    row, size = problem.axes[0], _vector_size(problem)
    is_large = problem.elements > size * card.num_sms * _THREADS_PER_SM
    y_axis = problem.transposed_axis()
    if y_axis and (threads := _threads_per_tile(problem, y_axis, is_large)):
        return "vadd_tiles", threads
    is_dense = len(problem.axes) == 1 and row.strides == (1, 1, 1) and not _is_mixed(problem)
    if is_dense and row.size >= size and all(problem.is_aligned(i, 0, size) for i in range(3)):
        return "vadd_dense", 128 if size >= 8 else 256
    if _is_aligned(problem, None):
        return "vadd_rows_aligned", 256
    is_long = row.size * _word_bytes(problem) >= _MIN_UNALIGNED_BYTES
    if max(row.strides) == 1 and is_long and size > 2:  # Vectors of two elements gain nothing.
        return "vadd_rows_unaligned", 256
    return "vadd_rows_scalar", 256


def _outer_axes(axes: Sequence[Axis]) -> Settings:
    return {
        "outer_sizes": [axis.size for axis in axes],
        "outer_strides": [stride for axis in axes for stride in axis.strides],
    }


def _dense(problem: VaddProblem, card: Card, threads: int, size: int) -> Settings:
    vectors, tail = divmod(problem.elements, size)
    return {
        "blocks": ceil_div(vectors + tail, threads),
        "vectors": vectors,
        "tail": tail,
        # Where L2 has room for the result but not for all three, the inputs are evicted first.
        "evict_first": card.l2_bytes // 8 < vectors * VECTOR_BYTES < card.l2_bytes,
    }


def _rows(problem: VaddProblem, threads: int, fragments: int, size: int) -> Settings:
    row = problem.axes[0]
    # A row that starts inside one of out's vectors may reach into one more.
    per_row = ceil_div(row.size + (0 if problem.is_aligned(0, 0, size) else size - 1), size)
    count = per_row * (problem.elements // row.size)
    return {
        "blocks": ceil_div(count, threads * fragments),
        "steps": row.strides,
        "length": row.size,
        "fragments_per_row": per_row,
        "num_fragments": count,
        "fragments": fragments,
        **_outer_axes(problem.outer_axes()),
    }


def _tiles(problem: VaddProblem, y_axis: int, threads: int, size: int) -> Settings:
    x, y, outer = problem.axes[0], problem.axes[y_axis], problem.outer_axes(y_axis)
    width, height = _tile(problem, y_axis, threads)
    tiles = ceil_div(x.size, width), ceil_div(y.size, height)
    transposed = [operand for operand in (1, 2) if problem.is_transposed(operand, y_axis)]
    return {
        "blocks": math.prod(tiles) * math.prod(axis.size for axis in outer),
        "sizes": (x.size, y.size),
        "strides": x.strides + y.strides,
        "log2_tile": [(side // size).bit_length() - 1 for side in (width, height)],
        "tiles": tiles,
        "fragments": FRAGMENTS["vadd_tiles"],
        "slots": [transposed.index(operand) if operand in transposed else -1 for operand in (1, 2)],
        "shared_bytes": len(transposed) * width * height * _word_bytes(problem),
        **_outer_axes(outer),
    }


def _step(starts: Sequence[int], problem: VaddProblem, card: Card) -> Step:
    kernel, threads = _choose(problem, card)
    operands, y_axis = problem.operands, problem.transposed_axis()
    size = 1 if kernel == "vadd_rows_scalar" else _vector_size(problem)
    if kernel == "vadd_dense":
        shape = _dense(problem, card, threads, size)
    elif y_axis and kernel == "vadd_tiles":
        shape = _tiles(problem, y_axis, threads, size)
    else:
        shape = _rows(problem, threads, FRAGMENTS[kernel], size)
    buffers = [
        Buffer(name, start * each.dtype.itemsize)
        for name, start, each in zip(("out", "a", "b"), starts, operands, strict=True)
    ]
    settings: Settings = {
        "dtype": problem.dtype,
        "alpha_bits": [] if problem.alpha is None else scalar_bits(problem.alpha, problem.dtype),
        "rounds_once": problem.rounds_once,
        "dtypes": [each.dtype for each in operands],
        "negated": [each.negated for each in operands],
        "on_host": [each.on_host for each in operands],
        "spans": [1 + sum((n - 1) * strides[i] for n, strides in problem.axes) for i in range(3)],
        "mixed": _is_mixed(problem),
        "word_bytes": _word_bytes(problem),
        "threads": threads,
    }
    return Step(kernel, buffers, {**settings, **shape})


def plan(problem: VaddProblem, card: Card) -> Plan:
    return Plan([_step(starts, part, card) for starts, part in problem.split_for_32bit_indexing()])
