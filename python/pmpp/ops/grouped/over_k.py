"""The product whose groups divide K: `out[g] = a[:, start:end] @ b[start:end]`.

It gives the gradients of the experts' weights. An empty group's matrix is zero.
"""

from dataclasses import replace
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.rules import Rules, Tensors
from pmpp.core.sizes import contiguous_strides
from pmpp.core.triton import Triton
from pmpp.gemm import select
from pmpp.ops.grouped import groups
from pmpp.ops.grouped.function import grouped_matmul
from pmpp.problems import grouped as problem

NAME = "_grouped_over_k"


def _check(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, *, out_dtype: torch.dtype | None
) -> Result:
    device = common_device(NAME, a=a, b=b, offsets=offsets)
    if a.dim() != 2:
        raise ValueError(f"pmpp.{NAME}: a has shape {tuple(a.shape)}; it must be (M, K)")
    groups.check_operands(NAME, a, False, b=b)
    groups.check_offsets(NAME, offsets, offsets.numel())
    if out_dtype is not None:
        require_dtype(NAME, "out_dtype", out_dtype, (a.dtype, torch.float32))
    shape = (offsets.shape[0], a.shape[0], b.shape[1])
    return Result(shape, contiguous_strides(shape), out_dtype or a.dtype, device)


def _formula(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, *, out_dtype: torch.dtype | None
) -> torch.Tensor:
    dtype, wide = out_dtype or a.dtype, torch.promote_types(a.dtype, torch.float32)
    result = a.new_zeros((offsets.shape[0], a.shape[0], b.shape[1]), dtype=dtype)
    a, b = a.to(wide), b.to(wide)
    if (known := groups.slices(NAME, offsets, b.shape[0])) is not None:
        for group, terms in enumerate(known):
            result[group] = a[:, terms] @ b[terms]
        return result
    # Each term belongs to the first group that ends past it, as in the kernels.
    term = torch.arange(b.shape[0], dtype=torch.int32, device=offsets.device)
    owner = torch.searchsorted(offsets.cummax(0).values, term, right=True)
    for group in range(offsets.shape[0]):
        own = owner == group
        result[group] = a.where(own, 0) @ b.where(own.unsqueeze(1), 0)
    return result


def _describe(
    out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, **_: object
) -> problem.GroupedProblem:
    """Here it is `a` and `b` that have a batch stride of 0."""
    if b.shape[0] > problem.MAX_ROWS:
        raise ValueError(f"pmpp: b has {b.shape[0]} rows; the most is {problem.MAX_ROWS}")
    each = problem.describe(out[0], a, b.expand(len(out), -1, -1), offsets, activation=None)
    return replace(each, out=problem.matrices(out, each.batch))


def _triton() -> Triton:
    from pmpp.triton_ops.grouped.launch import prepare_over_k

    return Triton(prepare_over_k)


def _save(ctx: Any, call: Call, result: torch.Tensor) -> None:
    ctx.save_for_backward(*call.tensors.values())
    ctx.backend = call.backend


def _backward(ctx: Any, grad: torch.Tensor) -> Tensors:
    a, b, offsets = ctx.saved_tensors
    grad, grad_a, grad_b = grad.to(a.dtype), None, None
    if ctx.needs_input_grad[0]:
        grad_a = grouped_matmul(b, grad.transpose(1, 2), offsets, backend=ctx.backend).t()
    if ctx.needs_input_grad[1]:
        grad_b = grouped_matmul(a.t(), grad, offsets, backend=ctx.backend)
    return grad_a, grad_b, None


def _flops(call: Call, result: Result) -> int:
    return 2 * result.shape[1] * dict(call.present())["b"].numel()


OP = Op(
    name=NAME,
    tensors="Tensor a, Tensor b, Tensor offsets",
    options="ScalarType? out_dtype=None",
    check=_check,
    formula=_formula,
    describe=_describe,
    cuda=select.plan_grouped_over_k,
    kernels="gemm",
    triton=_triton,
    rules=Rules(_save, _backward, flops=_flops),
    prefers_triton=lambda card: True,  # The CUDA kernel does not use Hopper's wgmma.
)
