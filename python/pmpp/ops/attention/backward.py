"""Attention's gradients, with the same bits on every run and in memory that is linear in tokens.

Both ops take the result's gradient, the forward's two results and the forward's arguments. A mask
must come with its `extents`.

`_attention_backward` returns the gradients of `q`, `k` and `v`, and `delta`: the dot product of
each row of the result with its gradient. `_attention_mask_gradient` returns the gradient of an
additive mask.

A row whose gradient is all zero adds nothing, even if it holds NaN. Any other row that has met NaN
or infinity spoils the gradients of its own query and of the keys that it sees, and no others.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.rules import Rules
from pmpp.core.sizes import agree, contiguous_strides, holds
from pmpp.core.triton import Triton
from pmpp.ops.attention import backward_cuda, derivatives
from pmpp.ops.attention import op as forward
from pmpp.problems import attention_backward as problems

Tensor = torch.Tensor
NAME, MASK_NAME = "_attention_backward", "_attention_mask_gradient"


def _check(
    grad: Tensor, result: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> tuple[Result, ...]:
    q, k, v, mask, extents = inputs[:5]
    out, rows = forward.check(*inputs, None, None, widen=False, **options)
    common_device(NAME, q=q, grad=grad, result=result, lse=lse)
    for name, tensor, like in ("grad", grad, out), ("result", result, out), ("lse", lse, rows):
        require_dtype(NAME, name, tensor.dtype, [like.dtype])
        if tensor.dim() != len(like.shape) or not all(map(agree, tensor.shape, like.shape)):
            raise ValueError(
                f"pmpp.{NAME}: {name} has shape {tuple(tensor.shape)}; it must be {like.shape}"
            )
    if holds(q.numel() == 0):
        raise ValueError(f"pmpp.{NAME}: q has shape {tuple(q.shape)}; it must not be empty")
    if mask is not None and (extents is None or not extents.is_contiguous()):
        raise ValueError(f"pmpp.{NAME}: mask must come with its extents, which are contiguous")
    gradients = (
        Result(tuple(x.shape), forward.strides_like(x, k, x.shape), x.dtype, x.device)
        for x in (q, k, v)
    )
    return *gradients, rows


def _check_mask(*tensors: Any, **options: Any) -> Result:
    _check(*tensors, **options)
    if (mask := tensors[6]) is None or mask.dtype == torch.bool:
        raise TypeError(f"pmpp.{MASK_NAME}: mask must be an additive mask")
    return Result(tuple(mask.shape), contiguous_strides(mask.shape), mask.dtype, mask.device)


def _gradients(
    grad: Tensor, result: Tensor, lse: Tensor, *inputs: Any, **options: Any
) -> derivatives.Gradients:
    q, k, v, mask, _, *others = inputs
    has_gradient = (grad != 0).any(-1, keepdim=True)
    spoiled = has_gradient & ~((grad.float() * result).sum(-1) + lse)[..., None].isfinite()
    grad, q, k, v = (x.where(x.isfinite(), 0) for x in (grad, q, k, v))
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.where(mask < torch.inf, 0)
    return derivatives.gradients(
        grad, derivatives.Inputs(q, k, v, mask, *others), spoiled, **options
    )


def _formula(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
    found = _gradients(*tensors, **options)
    return found.q, found.k, found.v, found.delta


def _mask_formula(*tensors: Any, **options: Any) -> Tensor:
    mask = tensors[6]
    return _gradients(*tensors, **options).mask.sum_to_size(mask.shape).to(mask.dtype)


def _batch(call: Call, batched: Collection[str], result: Result) -> Any:
    """One call for each sample. `jacrev` needs this, to batch the result's gradient."""
    samples = zip(*(call.tensors[name].unbind() for name in batched), strict=True)  # type: ignore[union-attr]
    found = [call.op.unpack(call.again(**dict(zip(batched, x, strict=True)))) for x in samples]
    return call.op.pack([torch.stack(each) for each in zip(*found, strict=True)])


def _triton(name: str) -> Triton:
    from pmpp.triton_ops.attention import backward_launch

    return Triton(getattr(backward_launch, name))


OP = Op(
    name=NAME,
    tensors="Tensor grad, Tensor result, Tensor lse, Tensor q, Tensor k, Tensor v, "
    + ", ".join(f"Tensor? {name}=None" for name in ("mask", "extents", "sinks", *problems.LENGTHS)),
    options=forward.OP.options.replace(" bool widen=False,", ""),
    results=4,
    check=_check,
    formula=_formula,
    describe=problems.describe,
    cuda=lambda problem, card: backward_cuda.plan(problem, card),
    kernels="attention",
    triton=lambda: _triton("prepare"),
    rules=Rules(batch=_batch),
    prefers_triton=forward.OP.prefers_triton,
)
MASK_OP = replace(
    OP,
    name=MASK_NAME,
    results=1,
    check=_check_mask,
    formula=_mask_formula,
    cuda=None,
    kernels=None,
    triton=lambda: _triton("prepare_mask"),
)
