"""The gradient of an op that has no backward kernel: autograd's, through its formula."""

from dataclasses import replace
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.rules import Rules, Tensors


def _save(ctx: Any, call: Call, result: Any) -> None:
    ctx.save_for_backward(*call.tensors.values())


def _backward(ctx: Any, *grads: torch.Tensor | None) -> Tensors:
    create_graph, needs = torch.is_grad_enabled(), ctx.needs_input_grad[:-1]
    with torch.enable_grad():
        # Views keep two arguments apart that are one tensor.
        tensors: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        call = replace(ctx.call, tensors=dict(zip(ctx.call.tensors, tensors, strict=True)))
        pairs = zip(call.op.unpack(call.formula()), grads, strict=True)
        used = [
            (result, grad) for result, grad in pairs if grad is not None and result.requires_grad
        ]
    if not used:
        return [None] * len(tensors)
    results, given = zip(*used, strict=True)
    wanted = [t for t, is_needed in zip(tensors, needs, strict=True) if is_needed]
    found = iter(
        torch.autograd.grad(results, wanted, given, create_graph=create_graph, allow_unused=True)
    )
    paired = ((t, next(found) if need else None) for t, need in zip(tensors, needs, strict=True))
    # Each gradient gets its input's layout, whichever the formula works in.
    return [grad if grad is None else torch.empty_like(t).copy_(grad) for t, grad in paired]


#: The formula runs again in the backward pass, so the forward keeps only its inputs.
FORMULA_RULES = Rules(_save, _backward)
