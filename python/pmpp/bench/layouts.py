"""Layouts of tensors, and the random ones with which the sweeps look for slow cases."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from pmpp.bench.machine import Machine, short_name


class Layout(NamedTuple):
    """A view of a contiguous tensor: permuted, cropped, stepped through and shifted."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The dimensions as they are stored, the slowest first. By default they are in order.
    order: Sequence[int] = ()
    #: By dimension, the step of its slice, and the elements cropped off its end.
    steps: Mapping[int, int] = {}
    crops: Mapping[int, int] = {}
    offset: int = 0

    def __str__(self) -> str:
        shape, strides = (
            separator.join(map(str, numbers))
            for separator, numbers in (("x", self.shape), (",", self._strides(self.shape)[0]))
        )
        start = f" from {self.offset}" * bool(self.offset)
        return f"{short_name(self.dtype)} {shape} by {strides}{start}"

    def make(self, machine: Machine) -> torch.Tensor:
        shape = [machine.size(size) for size in self.shape]
        strides, stored = self._strides(shape)
        values = machine.values([self.offset + stored], self.dtype)
        return values.as_strided(shape, strides, self.offset)

    def _strides(self, shape: Sequence[int]) -> tuple[list[int], int]:
        """The strides, and the number of elements in the contiguous tensor."""
        strides, stored = [0] * len(shape), 1
        for dim in reversed(self.order or range(len(shape))):
            strides[dim] = stored * self.steps.get(dim, 1)
            stored = strides[dim] * shape[dim] + stored * self.crops.get(dim, 0)
        return strides, stored


def make_all(layouts: Sequence[Layout], machine: Machine) -> list[torch.Tensor]:
    return [layout.make(machine) for layout in layouts]


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    """A whole number from `low` to `high`."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def draw_shape(rng: random.Random, rank: int, elements: int) -> list[int]:
    """Tiny, round and odd sizes in any order, of at least `elements` in all."""
    shape: list[int] = []
    for _ in range(rank - 1):
        room = max(elements // math.prod(shape) // 2, 2)
        any_size = log_uniform(rng, 2, min(room, 4096))
        tiny, round_size = rng.randint(2, 8), 1 << any_size.bit_length() - 1
        shape.append(min(rng.choice([tiny, round_size, any_size]), room))
    rest = math.ceil(elements / math.prod(shape))
    shape.append(rng.choice([rest, 1 << (rest - 1).bit_length()]))
    return rng.sample(shape, rank)


def draw_layout(rng: random.Random, shape: Sequence[int], dtype: torch.dtype) -> Layout:
    dims = range(len(shape))
    order = list(dims)
    if len(shape) > 1 and rng.random() < 0.5:
        first, second = rng.sample(dims, 2)
        order[first], order[second] = second, first
        order = rng.choice([order, rng.sample(dims, len(dims))])
    # One dimension of each kind at most, so that a view keeps a fair share of what is stored.
    stepped, cropped = (rng.choice(dims) if rng.random() < 0.2 else None for _ in range(2))
    steps = {} if stepped is None else {stepped: rng.choice([2, 2, 3])}
    crops = {} if cropped is None else {cropped: rng.randint(1, min(shape[cropped], 16))}
    offset = rng.randint(1, 7) if rng.random() < 0.15 else 0
    return Layout(dtype, tuple(shape), order, steps, crops, offset)
