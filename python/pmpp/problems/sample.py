"""A call of `sample`, and the constants that fix which token it draws."""

from typing import NamedTuple

import torch

#: A draw first picks a block of this many tokens, by their total weight, and then one of them.
BLOCK = 1024
#: A block's weights, of which the largest is 1, are added as integers in this unit, so that their
#: order does not matter.
UNIT = 2.0**-32


class Problem(NamedTuple):
    rows: int
    vocabulary: int
    logits_strides: tuple[int, ...]
    #: Those of `out`, `seeds` and `steps`.
    vector_strides: tuple[int, ...]


def describe(
    out: torch.Tensor,
    logits: torch.Tensor,
    seeds: torch.Tensor,
    steps: torch.Tensor,
    *,
    temperature: float,
) -> Problem:
    rows, vocabulary = logits.shape
    strides = tuple(each.stride(0) for each in (out, seeds, steps))
    return Problem(rows, vocabulary, logits.stride(), strides)
