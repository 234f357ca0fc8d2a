"""The launch shape for a vadd problem."""

from dataclasses import dataclass, replace
from functools import partial

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.core.tiles import MIN_FILLED, WELL_FILLED, percent_filled, tile_shape
from pmpp.problems.vadd import VaddProblem


@dataclass(frozen=True)
class Config:
    """A launch shape. It never changes a result."""

    #: Bytes of the widest operand that a program covers.
    block_bytes: int
    warps: int
    #: With a transposed input: the height of a tile to aim for, in bytes of a column.
    column_bytes: int = 128
    #: Whether to use programmatic dependent launch, and prefetch dense inputs while the previous
    #: kernel finishes. That gains after a kernel of pmpp's, and loses after one of torch's.
    prefetch: bool = False
    #: Without vectors, a warp's accesses are consecutive elements, which suits misaligned inputs.
    vectors: bool = True
    #: One of `hints.HINTS` each, for loads and for stores.
    loads: str = ""
    stores: str = ""


_SMALLEST = Config(2048, 4)


def second_axis(problem: VaddProblem) -> int | None:
    """The axis that a block spans beside the row."""
    return problem.transposed_axis() or (1 if len(problem.axes) > 1 else None)


def block_shape(problem: VaddProblem, config: Config) -> tuple[int, int]:
    y_axis = second_axis(problem)
    aim = config.column_bytes // problem.max_itemsize if problem.transposed_axis() else 1
    sizes = problem.axes[0].size, problem.axes[y_axis].size if y_axis else 1
    return tile_shape(config.block_bytes // problem.max_itemsize, aim, *sizes)


def choose(problem: VaddProblem, card: Card) -> Config:
    if not has_tiny_planes(problem):
        return max(_candidates(problem, card), key=partial(_filled, problem))
    row, vector = problem.axes[0], VECTOR_BYTES // problem.max_itemsize
    aligned = all(problem.is_aligned(i, 0, vector) for i in range(3) if row.strides[i])
    return Config(4096, 4) if aligned and row.size % vector == 0 else Config(2048, 4, vectors=False)


def has_tiny_planes(problem: VaddProblem) -> bool:
    """Whether planes are too small to fill a block, so that one block must take several."""
    least = MIN_FILLED if problem.transposed_axis() else WELL_FILLED
    return len(problem.axes) > 2 and _filled(problem, _SMALLEST) < least


def _filled(problem: VaddProblem, config: Config) -> int:
    if (y_axis := second_axis(problem)) is None or len(problem.axes) == 2:
        return WELL_FILLED
    sizes = problem.axes[0].size, problem.axes[y_axis].size
    return percent_filled(block_shape(problem, config), *sizes)


def _candidates(problem: VaddProblem, card: Card) -> list[Config]:
    """The best config for blocks that are full, then smaller ones."""
    # Larger blocks keep more loads in flight; smaller ones spread a small problem over the card.
    bytes_per_sm = problem.elements * problem.max_itemsize // card.num_sms
    if y_axis := problem.transposed_axis():
        # Without vectors each element needs an address, so the largest tile costs occupancy.
        vector = VECTOR_BYTES // problem.max_itemsize
        aligned = all(problem.axes[i].size % vector == 0 for i in (0, y_axis)) and all(
            problem.is_aligned(i, 0, vector) or problem.is_aligned(i, y_axis, vector)
            for i in range(3)
        )
        return [
            *[Config(32768, 16, column_bytes=256)] * (aligned and bytes_per_sm > 128 << 10),
            *[Config(16384, 8)] * (bytes_per_sm > 32 << 10),
            *(Config(8192, 8), Config(4096, 4), _SMALLEST),
        ]
    steps = problem.axes[0].strides
    if any(steps[i] and not problem.is_aligned(i, 0, 2) for i in range(3)):
        return [replace(_SMALLEST, vectors=False)]
    if bytes_per_sm <= _SMALLEST.block_bytes:
        return [replace(_SMALLEST, prefetch=True)]
    return [Config(4096, 8), _SMALLEST] if bytes_per_sm > 128 << 10 else [_SMALLEST]
