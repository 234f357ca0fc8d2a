"""What the planner knows of a call that spreads tokens or combines rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.geometry import misalignment

#: Row indices are int32, with room for a warp to step past the last one.
MAX_ROWS = 1 << 30


class Matrix(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Matrix":
        return Matrix(tuple(tensor.shape), tensor.stride(), tensor.dtype, misalignment(tensor))


@dataclass(frozen=True)
class SpreadProblem:
    x: Matrix
    index: Matrix
    experts: int


@dataclass(frozen=True)
class CombineProblem:
    rows: Matrix
    places: Matrix
    weights: Matrix
