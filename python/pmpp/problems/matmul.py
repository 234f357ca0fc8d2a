"""A matmul call as a batch of M×K by K×N products."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices at a tensor's address. Strides are in elements.

    A stride is 0 along a dimension that is broadcast or has size one.
    """

    dtype: torch.dtype
    row_stride: int
    column_stride: int
    #: One for each of the problem's `batch` sizes.
    batch_strides: tuple[int, ...]
    #: Bytes from the last 16-byte boundary to the first element.
    misalignment: int


@dataclass(frozen=True)
class MatmulProblem:
    """`out = activation(a @ b + bias) + residual`, with `bias` and `residual` broadcast to `out`.

    Vectors have become matrices, batch dimensions are collapsed, and one that only `a`'s rows
    continue is folded into `m`. Only `k` may be 0.
    """

    m: int
    n: int
    k: int
    #: Fastest first; empty for a single product.
    batch: tuple[int, ...]
    a: Matrices
    b: Matrices
    out: Matrices
    bias: Matrices | None
    residual: Matrices | None
    activation: str | None
    batch_invariant: bool
    #: Whether the operands are fp32 and torch's precision setting allows TF32.
    tf32: bool
