"""Autograd and `vmap` from inside the dispatcher, one level at a time, as for a built-in op.

The public `autograd.Function` sits above the dispatcher, and `torch.library.register_autograd`
drops tangents and fails under `torch.func.grad`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from pmpp.torch_private.tracers import never_compile

#: Whether a `torch.func` transform is running.
is_transformed = torch._C._are_functorch_transforms_active
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
set_forward_mode_enabled = forward_ad._set_fwd_grad_enabled

_BATCHED = torch._C.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)


def is_in_forward_mode() -> bool:
    """Whether any tensor may carry a tangent, from `forward_ad` or from `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def single_level_function(name: str, methods: Mapping[str, Any]) -> Callable[..., Any]:
    """The `apply` of an `autograd.Function` with these methods that `torch.func` does not see."""
    # Compiled autograd asks a node's function for its key, which only the public class has.
    key = vars(torch.autograd.Function)["_compiled_autograd_key"]
    # Dynamo traces its `backward` only if that is a plain function.
    backward = staticmethod(lambda ctx, *grads: methods["backward"](ctx, *grads))
    members = {**methods, "backward": backward, "_compiled_autograd_key": key}
    never_compile(backward.__func__)
    function: Any = type(name, (_SingleLevelFunction,), members)

    def apply(*inputs: Any) -> Any:
        with enable_single_level_autograd_function():
            return function.apply(*inputs)

    return apply


class Batch:
    """Inside, the innermost `vmap` does not see calls."""

    def __enter__(self) -> "Batch":
        self._level = _functorch.current_level()
        self._guard = torch._C._ExcludeDispatchKeyGuard(_BATCHED)
        self._guard.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._guard.__exit__(*exception)

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """All the samples of `tensor` along a new first axis; None if it is not batched."""
        inner, axis = _functorch._unwrap_batched(tensor, self._level)
        return None if axis is None else inner.movedim(axis, 0)

    def wrap(self, samples: torch.Tensor) -> torch.Tensor:
        return _functorch._add_batch_dim(samples, 0, self._level)
