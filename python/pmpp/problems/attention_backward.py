"""Attention's backward pass as sizes and strides."""

from typing import Any, NamedTuple

import torch

from pmpp.core.sizes import contiguous_strides
from pmpp.problems import attention
from pmpp.problems.attention import AttentionProblem, Matrices, matrices

Tensor = torch.Tensor
#: The index tensors that a backward call takes.
LENGTHS = attention.INDICES[:3]


class BackwardProblem(NamedTuple):
    #: The forward call. Its `out` is the result that this call is given.
    forward: AttentionProblem
    grad: Matrices
    lse: Matrices
    #: The gradients of `q`, `k` and `v`, or that of the mask.
    gradients: tuple[Matrices, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """The steps from one row's extent to that of the next batch entry, head and query."""
        if self.forward.mask is None:
            return 0, 0, 0
        shape = self.forward.mask_shape
        return tuple(step * (n > 1) for step, n in zip(contiguous_strides(shape), shape))  # noqa: B905

    @property
    def length_strides(self) -> dict[str, tuple[int, int]]:
        return {name: attention.index_strides(getattr(self.forward, name)) for name in LENGTHS}


def describe(
    out: Tensor | tuple[Tensor, ...],
    grad: Tensor,
    result: Tensor,
    lse: Tensor,
    *inputs: Any,
    **options: Any,
) -> BackwardProblem:
    inputs += (None, None)  # It has no block table and no positions.
    forward = attention.describe((result, lse), *inputs, widen=False, **options)
    if isinstance(out, tuple):
        gradients = tuple(matrices(each, each.shape) for each in out[:3])
    else:
        gradients = (matrices(out, (*lse.shape, forward.keys)),)
    rows = matrices(lse[..., None], (*lse.shape, 1))
    return BackwardProblem(forward, matrices(grad, grad.shape), rows, gradients)
