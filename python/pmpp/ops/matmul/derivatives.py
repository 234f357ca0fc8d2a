"""matmul's gradients and tangent. Every product in them is a call of matmul itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from pmpp.core.call import Call
from pmpp.core.rules import Tensors
from pmpp.core.sizes import is_one
from pmpp.ops.matmul.function import matmul


class _Layout(NamedTuple):
    """What an operand's gradient has to match. It is known without saving the operand."""

    shape: torch.Size
    column_major: bool


def is_column_major(operand: torch.Tensor) -> bool:
    return operand.dim() > 1 and is_one(operand.stride(-2)) and not is_one(operand.stride(-1))


def result_gives_slope(call: Call) -> bool:
    """Whether the activation's derivative can be read off the fused result."""
    return call.options["activation"] == "relu" and call.tensors["residual"] is None


def save(
    ctx: Any, call: Call, result: torch.Tensor, preactivation: torch.Tensor | None = None
) -> None:
    """`preactivation` is given if a derivative needs it and the call stayed fused."""
    a, b = (dict(call.present())[name] for name in "ab")
    needs_a, needs_b, needs_bias = ctx.needs_input_grad[:3]
    masks = result_gives_slope(call) and (needs_a or needs_b or needs_bias)
    for_slope = result if masks else preactivation
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, for_slope)
    ctx.layouts, ctx.dtype = [_Layout(x.shape, is_column_major(x)) for x in (a, b)], a.dtype
    addends = call.tensors["bias"], call.tensors["residual"]
    ctx.wider = [None if x is None or x.itemsize <= result.itemsize else x.shape for x in addends]
    ctx.backend, ctx.batch_invariant = call.backend, call.options["batch_invariant"]


def backward(ctx: Any, grad: torch.Tensor) -> Tensors:
    a, b, rectified = ctx.saved_tensors
    inner = grad if rectified is None else times_slope("relu", grad, rectified)
    grad_residual = _sum_wide(grad, ctx.wider[1]) if ctx.needs_input_grad[3] else None
    return *linear_backward(ctx, a, b, inner), grad_residual


def linear_backward(
    ctx: Any, a: torch.Tensor | None, b: torch.Tensor | None, grad: torch.Tensor
) -> Tensors:
    """The gradients of `a`, `b` and `bias`, from that of `a @ b + bias` and what `save` kept."""
    like_a, like_b = ctx.layouts
    a_is_vector, b_is_vector = len(like_a.shape) == 1, len(like_b.shape) == 1
    grad_a = grad_b = None
    if a is not None or b is not None:
        matrix = grad.to(ctx.dtype)
        matrix = matrix.unsqueeze(-1) if b_is_vector else matrix
        matrix = matrix.unsqueeze(-2) if a_is_vector else matrix
    if b is not None:
        multiply = partial(matmul, backend=ctx.backend, batch_invariant=ctx.batch_invariant)
        b = b.unsqueeze(-1) if b_is_vector else b
        grad_a = _contract(_transposed(matrix), _transposed(b), like_a, multiply)
    if a is not None:
        # A shared `b` sums over all rows, so there is no invariance to keep and K may be split.
        invariant = ctx.batch_invariant and len(like_b.shape) > 2
        multiply = partial(matmul, backend=ctx.backend, batch_invariant=invariant)
        grad_b = _contract(a.unsqueeze(0) if a_is_vector else a, matrix, like_b, multiply)
    return grad_a, grad_b, _sum_wide(grad, ctx.wider[0]) if ctx.needs_input_grad[2] else None


def _sum_wide(grad: torch.Tensor, shape: torch.Size | None) -> torch.Tensor:
    """The gradient of an fp32 addend of `shape`, whose sum autograd would round to 16 bits."""
    if shape is None:
        return grad
    sizes = (1,) * (grad.dim() - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(sizes) if is_one(size)]
    return grad.sum(axes, dtype=torch.float32).reshape(shape) if axes else grad


def _transposed(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.transpose(-2, -1)


def _contract(
    x: torch.Tensor, y: torch.Tensor, like: _Layout, multiply: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """`x.mT @ y`, summed down to `like`'s shape and in its layout, so that autograd copies nothing.

    Batch axes that are summed become part of K, which spares a temporary for each of their entries.
    """
    rank = max(x.dim(), y.dim())
    sizes = (1,) * (rank - max(len(like.shape), 2)) + tuple(like.shape[:-2])
    if summed := [axis for axis, size in enumerate(sizes) if is_one(size)]:
        x, y = _merge_into_rows(x, rank, summed), _merge_into_rows(y, rank, summed)
    if like.column_major:
        product = _transposed(multiply(_transposed(y), x))
    else:
        product = multiply(_transposed(x), y)
    return product if product.dim() == len(like.shape) else product.reshape(like.shape)


def _merge_into_rows(matrices: torch.Tensor, rank: int, summed: list[int]) -> torch.Tensor:
    while matrices.dim() < rank:
        matrices = matrices.unsqueeze(0)
    kept = [axis for axis in range(rank - 2) if axis not in summed]
    if kept:
        matrices = matrices.permute(*kept, *summed, rank - 2, rank - 1)
    rows = matrices.shape[-2]
    for size in matrices.shape[len(kept) : -2]:
        rows = rows * size
    return matrices.reshape(*matrices.shape[: len(kept)], rows, matrices.shape[-1])


def tangent(call: Call, tangents: Tensors) -> torch.Tensor:
    a, b, total, residual = tangents
    linear = partial(call.again, activation=None, residual=None)
    if a is not None:
        total = linear(a=a, bias=total)
    if b is not None:
        total = linear(b=b, bias=total)
    if total is not None and (activation := call.options["activation"]) is not None:
        point = linear()
        total = times_slope(activation, total.to(point.dtype).expand_as(point), point)
    if total is None or residual is None:
        return next(term for term in (total, residual) if term is not None)
    return total + residual


def times_slope(
    activation: str, change: torch.Tensor, point: torch.Tensor, differentiable: bool = True
) -> torch.Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(change, point, 0)
    if activation == "silu":
        if not differentiable:  # torch's own has no derivative.
            return torch.ops.aten.silu_backward(change, point)
        gate = point.sigmoid()
        return change * gate * (1 + point * (1 - gate))
    approximate = {"gelu": "none", "gelu_tanh": "tanh"}[activation]
    return torch.ops.aten.gelu_backward(change, point, approximate=approximate)
