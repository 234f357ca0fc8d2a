"""grouped_matmul's gradients, autocast and FLOP count."""

from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.rules import Rules, Tensors
from pmpp.ops.grouped.function import grouped_matmul
from pmpp.ops.matmul import rules as matmul
from pmpp.ops.matmul.activations import ACTIVATIONS
from pmpp.ops.matmul.derivatives import is_column_major
from pmpp.torch_private.tensors import is_differentiated


def weight_gradient(
    a: torch.Tensor, grad: torch.Tensor, offsets: torch.Tensor, column_major: bool, backend: str
) -> torch.Tensor:
    """`a.T @ grad` for each group, in the weight's layout, so that autograd copies nothing."""
    over_k = torch.ops.pmpp._grouped_over_k.default
    if column_major:
        return over_k(grad.t(), a, offsets, backend=backend).transpose(1, 2)
    return over_k(a.t(), grad, offsets, backend=backend)


def _unfuse(call: Call) -> torch.Tensor | None:
    """A derivative needs the activation's input. Every activation keeps a row of zeros."""
    activation = call.options["activation"]
    if activation is None or not any(is_differentiated(x) for _, x in call.present()):
        return None
    call.check()
    return ACTIVATIONS[activation](call.again(activation=None))


def _save(ctx: Any, call: Call, result: torch.Tensor) -> None:
    tensors = dict(call.present())
    a, b = tensors["a"], tensors["b"]
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, tensors["offsets"])
    ctx.dtype, ctx.bias_dtype = a.dtype, tensors.get("bias", a).dtype
    ctx.column_major, ctx.backend = is_column_major(b), call.backend


def _backward(ctx: Any, grad: torch.Tensor) -> Tensors:
    a, b, offsets = ctx.saved_tensors
    grad_a = grad_b = grad_bias = None
    if ctx.needs_input_grad[3]:
        wide = torch.float32 if ctx.bias_dtype == torch.float32 != ctx.dtype else None
        grad_bias = torch.ops.pmpp._grouped_over_k.default(
            grad.new_ones(1, grad.shape[0]), grad, offsets, out_dtype=wide, backend=ctx.backend
        ).squeeze(1)
    grad = grad.to(ctx.dtype)
    if b is not None:
        grad_a = grouped_matmul(grad, b.transpose(1, 2), offsets, backend=ctx.backend)
    if a is not None:
        grad_b = weight_gradient(a, grad, offsets, ctx.column_major, ctx.backend)
    return grad_a, grad_b, None, grad_bias


RULES = Rules(_save, _backward, unfuse=_unfuse, autocast=matmul.RULES.autocast, flops=matmul.flops)
