"""Gives each token the weighted sum of its rows, which `_spread_tokens` placed.

The sum is in fp32, in the order of the token's choices, so the other tokens change no bit of it.
"""

from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.rules import Rules, Tensors
from pmpp.core.sizes import agree, contiguous_strides
from pmpp.ops.matmul.op import CPU_DTYPES, GPU_DTYPES
from pmpp.ops.routing import cuda
from pmpp.problems.routing import CombineProblem, Matrix

NAME = "_combine_rows"


def _check(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> Result:
    device = common_device(NAME, rows=rows, places=places, weights=weights)
    require_dtype(NAME, "rows", rows.dtype, GPU_DTYPES if rows.is_cuda else CPU_DTYPES)
    require_dtype(NAME, "places", places.dtype, (torch.int32,))
    require_dtype(NAME, "weights", weights.dtype, dict.fromkeys((rows.dtype, torch.float32)))
    if not (
        rows.dim() == places.dim() == weights.dim() == 2
        and all(map(agree, places.shape, weights.shape))
        and agree(rows.shape[0], places.numel())
    ):
        raise ValueError(
            f"pmpp.{NAME}: rows has shape {tuple(rows.shape)}, places {tuple(places.shape)} and "
            f"weights {tuple(weights.shape)}; they must be (T × C, H), (T, C) and (T, C)"
        )
    shape = (places.shape[0], rows.shape[1])
    return Result(shape, contiguous_strides(shape), rows.dtype, device)


def _formula(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros((places.shape[0], rows.shape[1]), dtype=wide)
    for place, weight in zip(places.unbind(1), weights.to(wide).unbind(1), strict=True):
        total = total + rows.index_select(0, place) * weight.unsqueeze(1)
    return total.to(rows.dtype)


def _save(ctx: Any, call: Call, result: torch.Tensor) -> None:
    rows, places, weights = call.tensors.values()
    ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, places, weights)


def _backward(ctx: Any, grad: torch.Tensor) -> Tensors:
    """`places` is a permutation, so the copy writes every row exactly once."""
    rows, places, weights = ctx.saved_tensors
    grad_rows = grad_weights = None
    if ctx.needs_input_grad[0]:
        scaled = (grad.unsqueeze(1) * weights.unsqueeze(2)).to(grad.dtype).flatten(0, 1)
        grad_rows = torch.empty_like(scaled).index_copy_(0, places.flatten().long(), scaled)
    if rows is not None:
        grad_weights = (rows[places] * grad.unsqueeze(1)).sum(2, dtype=weights.dtype)
    return grad_rows, None, grad_weights


OP = Op(
    name=NAME,
    tensors="Tensor rows, Tensor places, Tensor weights",
    check=_check,
    formula=_formula,
    describe=lambda out, *tensors: CombineProblem(*map(Matrix.of, tensors)),
    cuda=cuda.plan_combine,
    kernels="routing",
    rules=Rules(_save, _backward),
    formula_is_exact=True,
)
