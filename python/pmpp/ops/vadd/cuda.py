"""Chooses among vadd's CUDA kernels, and their launch shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, Axis, ceil_div
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.core.tiles import percent_filled, tile_shape
from pmpp.problems.vadd import PIECE_ELEMENTS, VaddProblem, scalar_bits


@dataclass(frozen=True)
class Config:
    """A kernel and its launch shape. They never change a result."""

    kernel: str
    #: A power of two.
    threads: int
    #: Tiles: the height to aim for, in bytes of a column.
    column_bytes: int = 128


#: Each kernel, with the chunks per thread that it is compiled for. One vector of each operand keeps
#: memory busy; more pay only for single elements, or to make a tile large.
CHUNKS = {
    "vadd_dense": 1,
    "vadd_dense_shifted": 1,
    "vadd_rows_whole": 1,
    "vadd_rows_ragged": 1,
    "vadd_rows_single": 4,
    "vadd_tiles_whole": 4,
    "vadd_tiles_single": 16,
}

# The most threads that a multiprocessor holds.
_RESIDENT_THREADS = 2048
# In percent. A tile this full is not worth shrinking, and one emptier than that loses to reading
# the turned input element by element.
_WELL_FILLED, _LEAST_FILLED = 70, 40
# The least plane for tiles. Narrower ones write scraps of sectors; in lower ones a turned input's
# elements lie so close that L1 serves as the tile.
_NARROWEST, _LOWEST = 12, 6
# L1 also serves a turned plane of up to this size better than a tile of single elements does.
_CACHED_PLANE_BYTES = 32 << 10
# It holds this many lines of a larger one, unless their pitch sends them all to a few of its sets.
_CACHED_LINES, _COLLIDING_PITCH = 128, 256
# Casts from 8 bytes are long, and only the largest tiles have the threads to hide them.
_LEAST_CAST_SIDE = 256
# In a shorter row, partial chunks cost more than vectors gain.
_LEAST_RAGGED_BYTES = 128
# Room for `out`'s lead, a whole vector, and one at each end that goes by single elements.
_LEAST_SHIFTED_VECTORS = 4


def _is_mixed(problem: VaddProblem) -> bool:
    on_card = (each for each in problem.operands if not each.on_host)
    return any(each.negated or each.dtype != problem.dtype for each in on_card)


def _word_bytes(problem: VaddProblem) -> int:
    return max(problem.widest, 4) if _is_mixed(problem) else problem.widest


def _chunk_size(problem: VaddProblem, kernel: str) -> int:
    return 1 if kernel.endswith("single") else VECTOR_BYTES // _word_bytes(problem)


def _is_whole(problem: VaddProblem, down: int | None) -> bool:
    """Whether every operand is broadcast, or lies in aligned vectors along the row or `down`."""
    size = VECTOR_BYTES // _word_bytes(problem)

    def is_whole(operand: int) -> bool:
        along = down if operand and down and problem.is_turned(operand, down) else 0
        whole = problem.is_aligned(operand, along, size) and problem.axes[along].size % size == 0
        return whole or problem.axes[0].strides[operand] == 0

    return all(map(is_whole, range(3)))


def _tile(problem: VaddProblem, down: int, config: Config) -> tuple[int, int]:
    size = _chunk_size(problem, config.kernel)
    elements = config.threads * CHUNKS[config.kernel] * size
    aim = min(max(config.column_bytes // _word_bytes(problem), size), elements // size)
    return tile_shape(elements, aim, problem.axes[0].size, problem.axes[down].size)


def _stays_cached(problem: VaddProblem, down: int) -> bool:
    """Whether a walk along `out`'s rows finds the turned inputs in L1."""
    row, between = problem.axes[0], problem.axes[1:down]
    pitch = max(row.strides) * problem.widest
    turned = [operand for operand in (1, 2) if problem.is_turned(operand, down)]
    if any(axis.strides[operand] for axis in between for operand in turned):
        return False
    lines_fit = row.size <= _CACHED_LINES and pitch % _COLLIDING_PITCH != 0
    return lines_fit or row.size * pitch <= _CACHED_PLANE_BYTES


def _choose_tiles(problem: VaddProblem, down: int, is_large: bool) -> Config | None:
    """None if the planes are too small for any tile."""
    if problem.axes[0].size < _NARROWEST or problem.axes[down].size < _LOWEST:
        return None
    kernel = "vadd_tiles_whole" if _is_whole(problem, down) else "vadd_tiles_single"
    is_single = kernel == "vadd_tiles_single"
    if (is_single or down > 1) and _stays_cached(problem, down):
        return None
    is_small = is_single or min(problem.axes[0].size, problem.axes[down].size) < _LEAST_CAST_SIDE
    if is_small and _is_mixed(problem) and _word_bytes(problem) == 8:
        return None
    # Larger tiles read longer runs; smaller ones spread a small problem over the card.
    configs = [Config(kernel, threads) for threads in (128, 64, 32)]
    if is_large and kernel == "vadd_tiles_whole":
        configs.insert(0, Config(kernel, 256, column_bytes=256))
    elif is_large and _word_bytes(problem) < 8:
        configs.insert(0, Config(kernel, 256))

    def filled(config: Config) -> int:
        sizes = problem.axes[0].size, problem.axes[down].size
        return min(percent_filled(_tile(problem, down, config), *sizes), _WELL_FILLED)

    best = max(configs, key=filled)
    return best if filled(best) >= _LEAST_FILLED else None


def choose_config(problem: VaddProblem, card: Card) -> Config:
    row, size = problem.axes[0], VECTOR_BYTES // _word_bytes(problem)
    is_large = problem.elements > size * card.num_sms * _RESIDENT_THREADS
    down = problem.turning_axis()
    if down and (tiles := _choose_tiles(problem, down, is_large)):
        return tiles
    is_dense = len(problem.axes) == 1 and row.strides == (1, 1, 1) and not _is_mixed(problem)
    is_aligned = all(problem.is_aligned(i, 0, size) for i in range(3))
    if is_dense and row.size >= (size if is_aligned else _LEAST_SHIFTED_VECTORS * size):
        kernel = "vadd_dense" if is_aligned else "vadd_dense_shifted"
        return Config(kernel, 128 if size >= 8 else 256)
    if _is_whole(problem, None):
        return Config("vadd_rows_whole", 256)
    is_long = row.size * _word_bytes(problem) >= _LEAST_RAGGED_BYTES
    if max(row.strides) == 1 and is_long and size > 2:  # Chunks of two elements gain nothing.
        return Config("vadd_rows_ragged", 256)
    return Config("vadd_rows_single", 256)


def _walk(axes: Sequence[Axis]) -> Settings:
    return {
        "outer_sizes": [axis.size for axis in axes],
        "outer_strides": [stride for axis in axes for stride in axis.strides],
    }


def _dense(problem: VaddProblem, card: Card, config: Config, size: int) -> Settings:
    # The aligned vectors around a shifted input's first and last would reach outside it.
    margin = size if config.kernel == "vadd_dense_shifted" else 0
    head = margin + -problem.operands[0].misalignment % VECTOR_BYTES // problem.widest
    vectors, rest = divmod(problem.elements - head - margin, size)
    return {
        "blocks": ceil_div(head + vectors + rest + margin, config.threads),
        "head": head,
        "vectors": vectors,
        "tail": rest + margin,
        # Where L2 has room for the result but not for all three, the inputs are evicted first.
        "evicts_first": card.l2_bytes // 8 < vectors * VECTOR_BYTES < card.l2_bytes,
    }


def _rows(problem: VaddProblem, config: Config, chunks: int, size: int) -> Settings:
    row = problem.axes[0]
    # A row that starts inside one of out's vectors may reach into one more.
    per_row = ceil_div(row.size + (0 if problem.is_aligned(0, 0, size) else size - 1), size)
    count = per_row * (problem.elements // row.size)
    return {
        "blocks": ceil_div(count, config.threads * chunks),
        "steps": row.strides,
        "length": row.size,
        "chunks_per_row": per_row,
        "chunk_count": count,
        **_walk(problem.outer_axes()),
    }


def _tiles(problem: VaddProblem, down: int, config: Config, size: int) -> Settings:
    x, y, outer = problem.axes[0], problem.axes[down], problem.outer_axes(down)
    width, height = _tile(problem, down, config)
    tiles = ceil_div(x.size, width), ceil_div(y.size, height)
    turned = [operand for operand in (1, 2) if problem.is_turned(operand, down)]
    return {
        "blocks": math.prod(tiles) * math.prod(axis.size for axis in outer),
        "sizes": (x.size, y.size),
        "strides": x.strides + y.strides,
        "tile_bits": [(side // size).bit_length() - 1 for side in (width, height)],
        "tiles": tiles,
        "slots": [turned.index(operand) if operand in turned else -1 for operand in (1, 2)],
        "shared_bytes": len(turned) * width * height * _word_bytes(problem),
        **_walk(outer),
    }


def _step(starts: Sequence[int], problem: VaddProblem, card: Card, config: Config) -> Step:
    kernel, operands = config.kernel, problem.operands
    size, down = _chunk_size(problem, kernel), problem.turning_axis()
    if kernel.startswith("vadd_dense"):
        shape = _dense(problem, card, config, size)
    elif down and kernel.startswith("vadd_tiles"):
        shape = _tiles(problem, down, config, size)
    else:
        shape = _rows(problem, config, CHUNKS[kernel], size)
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
        "threads": config.threads,
        "chunks": CHUNKS[kernel],
    }
    return Step(kernel, buffers, {**settings, **shape})


def plan(
    problem: VaddProblem, card: Card, config: Config | None = None, limit: int = PIECE_ELEMENTS
) -> Plan:
    """One launch for each piece of `limit` elements. `config` forces their kernel and shape."""
    return Plan(
        [
            _step(starts, piece, card, config or choose_config(piece, card))
            for starts, piece in problem.pieces(limit)
        ]
    )
