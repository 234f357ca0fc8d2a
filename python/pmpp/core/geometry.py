"""Arithmetic on sizes and strides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

#: The widest access that a thread makes. A problem knows an address only modulo this.
VECTOR_BYTES = 16


class Axis(NamedTuple):
    """One dimension that several operands iterate over together; strides are in elements."""

    size: int
    strides: tuple[int, ...]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def misalignment(tensor: torch.Tensor) -> int:
    """Bytes from the last vector boundary to the tensor's first element."""
    return tensor.data_ptr() % VECTOR_BYTES


def broadcast_strides(tensor: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of `tensor.expand(shape)`, with 0 on every dimension of size one."""
    own = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return (0,) * (len(shape) - len(own)) + tuple(own)


def collapse(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Axis, ...]:
    """The fewest axes that visit the same elements, the first operand's fastest axis first.

    A single element gives no axes.
    """
    axes = [Axis(n, tuple(steps)) for n, *steps in zip(shape, *strides, strict=True) if n != 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return tuple(merged)


def size_class(size: int) -> int:
    """The largest size that shares its choice of kernel with `size`.

    A planner that compares costs does so for these, so that a new size seldom needs a new choice.
    Classes are 8 wide up to 256, and from there 32 to each doubling.
    """
    return size if size <= 1 else round_up(size, max(8, 1 << (size - 1).bit_length() >> 6))
