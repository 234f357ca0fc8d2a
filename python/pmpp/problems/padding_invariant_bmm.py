"""A call of `padding_invariant_bmm` as sizes and strides."""

from typing import NamedTuple


class BmmProblem(NamedTuple):
    #: The batch, M, N and K.
    sizes: tuple[int, ...]
    #: Those of `a`, then those of `b`.
    strides: tuple[int, ...]
