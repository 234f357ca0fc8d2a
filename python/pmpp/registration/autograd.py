"""The kernel on the Autograd key: reverse mode, forward mode and their `torch.func` forms.

Like a built-in op's, this kernel records one level of differentiation and dispatches again.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Op
from pmpp.core.rules import Rules, Tensors
from pmpp.torch_private import transforms
from pmpp.torch_private.dispatch import below_autograd, is_device_next
from pmpp.torch_private.tensors import ORDINARY, is_differentiated, unpack_dual


class Derivatives:
    """Attaches an op's derivatives to its results. `compute` is its kernel on real tensors."""

    def __init__(self, op: Op, rules: Rules, compute: Callable[..., Any]) -> None:
        self._op, self._rules, self._compute = op, rules, compute
        self._overload = getattr(torch.ops.pmpp, op.name).default
        methods = {"forward": self.forward, "backward": self.backward, "jvp": self.jvp}
        # The class's name gives the result's `grad_fn` its name.
        name = f"Pmpp{op.name.title().replace('_', '')}"
        self._apply = transforms.single_level_function(name, methods)

    def kernel(
        self, keys: torch.DispatchKeySet, /, *args: torch.Tensor | None, **kwargs: Any
    ) -> Any:
        if not _may_be_differentiated(args):
            if is_device_next(keys):  # Spares a second trip through the dispatcher.
                return self._compute(*args, **kwargs)
            with below_autograd():
                return self._overload(*args, **kwargs)
        call = Call.bind(self._op, args, kwargs)
        if (result := self._rules.unfuse(call)) is not None:
            return result
        modes = torch.is_grad_enabled(), transforms.is_forward_mode_enabled()
        return self._apply(*call.tensors.values(), (call, kwargs, modes))

    def forward(self, ctx: Any, *inputs: Any) -> Any:
        *tensors, (call, kwargs, (reverse, forward)) = inputs
        # `apply` turned both modes off, but outer `torch.func` levels have yet to see the call.
        with (
            torch.set_grad_enabled(reverse),
            transforms.set_forward_mode_enabled(forward),
            below_autograd(),
        ):
            result = self._overload(*tensors, **kwargs)
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        # The call is kept without its tensors, so that checkpointing can free them.
        ctx.call = replace(call, tensors=dict.fromkeys(call.tensors))
        ctx.results = [(each.shape, each.dtype, each.device) for each in self._op.unpack(result)]
        if self._rules.save is not None:
            self._rules.save(ctx, call, result)
        return result

    def backward(self, ctx: Any, *grads: torch.Tensor | None) -> Tensors:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        if self._rules.backward is None:
            raise NotImplementedError(f"pmpp.{self._op.name} has no gradient")
        return (*self._rules.backward(ctx, *grads), None)

    def jvp(self, ctx: Any, *given: torch.Tensor | None) -> Any:
        if not any(dtype.is_floating_point for _, dtype, _ in ctx.results):
            return self._op.pack([None] * self._op.results)
        if self._rules.tangent is None:
            raise NotImplementedError(
                f"pmpp.{self._op.name} does not support forward-mode differentiation"
            )
        # Forward mode is off in here, which would hide the tangent from an outer `jvp`.
        with transforms.set_forward_mode_enabled(True):
            primals = [t if t is None else unpack_dual(t)[0] for t in ctx.saved_tensors]
            tangents = [t if t is None else t.to(p) for t, p in zip(given, primals, strict=False)]
            call = replace(ctx.call, tensors=dict(zip(ctx.call.tensors, primals, strict=True)))
            found = self._op.unpack(self._rules.tangent(call, tangents))
            return self._op.pack(
                [
                    each.to(device, dtype, copy=any(each is t for t in given)).expand(shape)
                    if each is not None and dtype.is_floating_point
                    else None
                    for each, (shape, dtype, device) in zip(found, ctx.results, strict=True)
                ]
            )


def _may_be_differentiated(tensors: Tensors) -> bool:
    """False only when the call has no derivative to record and no reason to be unfused."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in ORDINARY or is_differentiated(tensor)):
            return True
    # A graph that Dynamo traced enters forward mode in a way that `is_differentiated` cannot see.
    return transforms.is_transformed()
