"""gated_matmul's gradients, autocast and FLOP count."""

from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Result
from pmpp.core.rules import Rules, Tensors
from pmpp.ops.grouped.function import grouped_matmul
from pmpp.ops.grouped.rules import is_column_major, weight_gradient
from pmpp.ops.matmul import rules as matmul_rules
from pmpp.ops.matmul.activations import ACTIVATIONS
from pmpp.ops.matmul.derivatives import times_slope
from pmpp.ops.matmul.function import matmul
from pmpp.torch_private.tensors import is_differentiated


def _with_aux(call: Call) -> torch.Tensor | None:
    """The result comes from the unrounded accumulators here too, so its bits do not change."""
    if not any(is_differentiated(tensor) for _, tensor in call.present()):
        return None
    return call.through(torch.ops.pmpp._gated_matmul_with_sums.default)[0]


def _save(ctx: Any, call: Call, results: tuple[torch.Tensor, ...]) -> None:
    tensors = dict(call.present())
    weights = tensors["gate"], tensors["up"]
    needs_a, needs_gate, needs_up = ctx.needs_input_grad[:3]
    ctx.save_for_backward(
        tensors["a"] if needs_gate or needs_up else None,
        *(weight if needs_a else None for weight in weights),
        call.tensors["offsets"],
        *results[1:],
    )
    ctx.column_major = [is_column_major(weight) for weight in weights]
    ctx.activation, ctx.backend = call.options["activation"], call.backend


def _backward(ctx: Any, grad: torch.Tensor | None, *direct: torch.Tensor | None) -> Tensors:
    """The two products have `direct` gradients only in a second derivative."""
    a, gate, up, offsets, gates, ups = ctx.saved_tensors
    grad = torch.zeros_like(gates) if grad is None else grad
    if ctx.activation is None:
        inner = [grad * ups, grad * gates]
    else:
        slope = times_slope(ctx.activation, grad * ups, gates, torch.is_grad_enabled())
        inner = [slope, grad * ACTIVATIONS[ctx.activation](gates)]
    inner = [x if more is None else x + more for x, more in zip(inner, direct, strict=True)]

    grad_a = None
    if gate is not None and offsets is None:
        first = matmul(inner[0], gate.t(), backend=ctx.backend)
        grad_a = matmul(inner[1], up.t(), None, first, backend=ctx.backend)
    elif gate is not None:
        grad_a = grouped_matmul(inner[0], gate.transpose(1, 2), offsets, backend=ctx.backend)
        grad_a = grad_a + grouped_matmul(inner[1], up.transpose(1, 2), offsets, backend=ctx.backend)

    def of_weight(index: int) -> torch.Tensor | None:
        if not ctx.needs_input_grad[1 + index]:
            return None
        if offsets is not None:
            return weight_gradient(a, inner[index], offsets, ctx.column_major[index], ctx.backend)
        x, y = (each.unsqueeze(0).flatten(0, -2) for each in (a, inner[index]))
        if ctx.column_major[index]:
            return matmul(y.t(), x, batch_invariant=False, backend=ctx.backend).t()
        return matmul(x.t(), y, batch_invariant=False, backend=ctx.backend)

    return grad_a, of_weight(0), of_weight(1), None


def _flops(call: Call, result: Result) -> int:
    return 2 * matmul_rules.flops(call, result)


RULES = Rules(unfuse=_with_aux, autocast=lambda name, dtype: True, flops=_flops)
RULES_WITH_SUMS = Rules(_save, _backward, flops=_flops)
