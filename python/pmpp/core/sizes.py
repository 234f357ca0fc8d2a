"""Questions about sizes, which while tracing may be symbolic or depend on data."""

from collections.abc import Sequence
from typing import cast

import torch

from pmpp.torch_private.tracers import check_when_run


def holds(condition: bool | torch.SymBool) -> bool:
    """False for a condition that depends on data, which tracing cannot decide."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def is_one(size: int) -> bool:
    """A size that depends on data counts as not broadcast, as in torch's own ops."""
    return holds(size == 1)


def agree(first: int, second: int) -> bool:
    """Whether two sizes are equal. If that depends on data, it is asserted when the graph runs."""
    if holds(first != second):
        return False
    if not holds(first == second):
        check_when_run(first == second)
    return True


def broadcast(first: int, second: int) -> int | None:
    """The size that two sizes broadcast to, or None if they do not."""
    if is_one(first):
        return second
    return first if is_one(second) or agree(first, second) else None


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * ((size or 1) if type(size) is int else cast(int, torch.sym_max(size, 1)))
    return tuple(reversed(strides))
