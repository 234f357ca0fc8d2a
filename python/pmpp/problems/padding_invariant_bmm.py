"""What the anchored product's kernel is told."""

from typing import NamedTuple


class BmmProblem(NamedTuple):
    #: Matrices, rows, columns and terms.
    sizes: tuple[int, ...]
    #: Those of `a`, then those of `b`.
    strides: tuple[int, ...]
