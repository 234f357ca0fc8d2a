"""Attention's rules for autograd, and its FLOP count. The log-sum-exp has no derivative."""

from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Result
from pmpp.core.rules import Rules, Tensors
from pmpp.core.unrouted import unrouted
from pmpp.ops.attention import backward, derivatives
from pmpp.torch_private.dispatch import no_autocast
from pmpp.torch_private.transforms import is_in_forward_mode

Tensor = torch.Tensor


def _refuse_new_arguments(call: Call, others: list[Tensor | None]) -> None:
    options = call.options
    has_window = options["lower_right"] or max(options["window_left"], options["window_right"]) >= 0
    if has_window or options["softcap"] or any(each is not None for each in others):
        raise NotImplementedError("pmpp._attention: only masks and is_causal have derivatives")


def _save(ctx: Any, call: Call, results: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(results[1])
    q, k, v, mask, _, *others = call.tensors.values()
    _refuse_new_arguments(call, others)
    assert q is not None and k is not None and v is not None
    ctx.save_for_backward(q, k, v, mask, *results)
    ctx.options = call.options["scale"], call.options["is_causal"]
    # Chosen now, since `sdpa_kernel` may have ended by the time of the backward pass.
    is_plain = not (call.options["widen"] or is_in_forward_mode())
    ctx.kernel = backward.choose_kernel(q, k, v, mask, ctx.options[1]) if is_plain else None


def _backward(ctx: Any, grad: Tensor, _: None) -> Tensors:
    q, k, v, mask, out, lse = ctx.saved_tensors
    wants_mask = ctx.needs_input_grad[3]
    if ctx.kernel is None or is_in_forward_mode():
        grads = _by_formula(ctx.options, wants_mask, grad, q, k, v, mask)
    else:
        compute = _Fused.apply if torch.is_grad_enabled() else _Fused.forward
        grads = compute(grad, q, k, v, mask, out, lse, *ctx.options, ctx.kernel, wants_mask)
    return *grads[:3], grads[3] if wants_mask else None, *[None] * 7


def _by_formula(options: tuple[float, bool], wants_mask: bool, *tensors: Any) -> tuple[Tensor, ...]:
    grad, q, k, v, mask = tensors
    with unrouted(), no_autocast():
        *grads, of_scores = derivatives.gradients(grad, q, k, v, mask, *options)
        return (
            (*grads, of_scores.sum_to_size(mask.shape).to(mask.dtype)) if wants_mask else (*grads,)
        )


class _Fused(torch.autograd.Function):
    """The gradients from a fused kernel. Only differentiating them again builds the scores.

    `torch.func.grad` records its backward pass, and would otherwise need far more memory.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(torch.ops.pmpp._attention_backward.default(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.options, ctx.wants_mask = inputs[7:9], inputs[10]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        tensors, count = ctx.saved_tensors, 4 + ctx.wants_mask

        def formula(*varied: Tensor) -> tuple[Tensor, ...]:
            return _by_formula(ctx.options, ctx.wants_mask, *varied, *tensors[count:])

        pull_back = torch.func.vjp(formula, *tensors[:count])[1]
        return *pull_back(grads[: count - 1]), *[None] * (11 - count)


def _tangent(call: Call, tangents: Tensors) -> tuple[Tensor, None]:
    tensors: Any = [*call.tensors.values()][:4]
    options = call.options["scale"], call.options["is_causal"]
    with unrouted(), no_autocast():
        return derivatives.tangent(*tensors, tangents, *options), None  # type: ignore[call-arg]


def _flops(call: Call, result: Result) -> int:
    tensors = dict(call.present())
    (batches, heads, queries, value_size), k = result.shape, tensors["k"]
    return 2 * batches * heads * queries * k.shape[2] * (k.shape[3] + value_size)


RULES = Rules(_save, _backward, _tangent, flops=_flops)
