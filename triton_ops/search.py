"""What the ops' search spaces share. `Space` in `pmpp.core.triton` is their interface."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pmpp.core.geometry import ceil_div

#: "evict_last" is left out: it wins only by keeping the timer's own operands in L2.
LOAD_HINTS = ("", ".cg", "evict_first")
STORE_HINTS = ("", ".cs", "evict_first")


def varied(config: Any, **values: Iterable[object]) -> Iterator[Any]:
    """`config` with one field at a time set to each of its `values`."""
    return (replace(config, **{name: value}) for name in values for value in values[name])


def size_class(size: int, bounds: tuple[int, ...]) -> str:
    """The least bound that `size` is within, as text."""
    return next((f"<={bound}" for bound in bounds if size <= bound), f">{bounds[-1]}")


def traffic_class(size: int) -> str:
    """For an op that moves `size` bytes: from launch-bound, past L2, to steady streaming."""
    return size_class(ceil_div(size, 1 << 20), (1, 4, 16, 64, 256)) + "MiB"
