"""Whether strided tensors share memory, decided exactly so that interleaved views are accepted."""

import math
from collections.abc import Iterable

import torch

from pmpp.core.geometry import broadcast_strides, ceil_div

#: After this many branches the search gives up, and the tensors count as overlapping.
_SEARCH_LIMIT = 100_000

#: `(step, low, high)`: any multiple of `step` from `low * step` to `high * step`.
_Term = tuple[int, int, int]


def span(tensor: torch.Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    return tensor.element_size() + sum(step * last for step, last in _steps(tensor))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two indices name one element."""
    if tensor.numel() == 0:
        return False
    steps, reach = _steps(tensor), 0
    for step, last in reversed(steps):
        if step <= reach:
            break
        reach += step * last
    else:
        return False  # Each axis steps over all the faster ones, as in most tensors.
    # Two indices first differ along some axis, and are free along the later ones.
    return any(
        _can_sum([(step, 1, last), *((s, -n, n) for s, n in steps[axis + 1 :])], 0, 0)
        for axis, (step, last) in enumerate(steps)
    )


def overlap(first: torch.Tensor, second: torch.Tensor, distance: int) -> bool:
    """Whether the two share a byte, when `second` starts `distance` bytes after `first`."""
    if first.numel() == 0 or second.numel() == 0 or not -span(second) < distance < span(first):
        return False
    terms = [(s, 0, n) for s, n in _steps(first)] + [(s, -n, 0) for s, n in _steps(second)]
    low, high = distance - first.element_size() + 1, distance + second.element_size() - 1
    return _can_sum(terms, low, high)


def coincide(out: torch.Tensor, operand: torch.Tensor, distance: int) -> bool:
    """Whether `operand`, broadcast to `out`'s shape, is `out` element for element."""
    return (
        distance == 0
        and operand.element_size() == out.element_size()
        and broadcast_strides(operand, out.shape) == broadcast_strides(out, out.shape)
    )


def _steps(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the last index of each axis longer than one, widest first."""
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted(((s * tensor.element_size(), n - 1) for s, n in axes if n > 1), reverse=True)


def _can_sum(terms: Iterable[_Term], low: int, high: int) -> bool:
    """Whether one multiple from each term can add up to a value from `low` to `high`."""
    ranges: dict[int, tuple[int, int]] = {}
    for step, least, most in terms:
        if step:
            below, above = ranges.get(step, (0, 0))
            ranges[step] = (below + least, above + most)
    steps = sorted(ranges, reverse=True)
    budget = _SEARCH_LIMIT

    def search(level: int, low: int, high: int) -> bool:
        nonlocal budget
        budget -= 1
        if level == len(steps):
            return low <= 0 <= high
        divisor = math.gcd(*steps[level:])
        if ceil_div(low, divisor) > high // divisor:
            return False
        step, rest = steps[level], steps[level + 1 :]
        first = max(ranges[step][0], ceil_div(low - sum(s * ranges[s][1] for s in rest), step))
        last = min(ranges[step][1], (high - sum(s * ranges[s][0] for s in rest)) // step)
        return any(
            budget < 0 or search(level + 1, low - i * step, high - i * step)
            for i in range(first, last + 1)
        )

    return search(0, low, high)
