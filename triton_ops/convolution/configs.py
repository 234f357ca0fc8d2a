"""The implicit GEMM's tile. It follows the sizes, and changes no bit."""

from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems.convolution import ConvolutionProblem


class Config(NamedTuple):
    #: Pixels.
    block_m: int
    #: Filters.
    block_n: int
    block_k: int
    warps: int
    stages: int
    #: Whether the filters are the left operand, of which tensor cores take 64 rows at a time.
    swap: bool = False


def choose(problem: ConvolutionProblem, card: Card, rows: int, k: int, repeats: int) -> Config:
    if problem.dtype.itemsize == 4:
        return Config(128, 64, 32, 4, 3) if problem.uses_tf32 else Config(64, 64, 16, 4, 2)
    outputs = problem.weight.images
    tiles = ceil_div(rows, 128) * ceil_div(outputs, 128) * repeats
    if tiles < 48:
        return Config(64, 32, 128, 4, 4)
    return Config(128, 128 if outputs > 64 else 64, 64, 4, 3)
