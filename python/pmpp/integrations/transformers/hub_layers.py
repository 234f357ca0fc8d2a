"""In the mode, a layer with a kernel from the Hugging Face Hub runs its torch `forward`.

Such kernels bypass the mode's routes, and some change their order of summation with the batch.
The `kernels` package binds a Hub class's `forward` to each layer, and treats a function such as the
rotary embedding as a small layer. Nothing lists those layers, their copies or the wrappers that
hold their methods. All of them share the Hub's function, so the mode swaps that function's code,
and touches no layer. A descriptor on the layers' classes would break `torch.compile`.
"""

import contextlib
import functools
import sys
from types import CodeType, FunctionType, MethodType
from typing import Any
from unittest import mock

import torch

from pmpp.integrations.transformers.forwarding import forwarding_code
from pmpp.integrations.transformers.mode import is_in_mode, warn_once
from pmpp.torch_private.tracers import constant_when_compiled


def is_hub_forward(layer: torch.nn.Module, forward: Any) -> bool:
    """Whether `forward` is a Hub kernel's, or the class's own, to which pickling resets it."""
    return (
        isinstance(forward, MethodType)
        and forward.__self__ is layer
        and (forward.__func__ is type(layer).forward or _is_from_hub(forward.__func__))
    )


@constant_when_compiled
def _is_from_hub(function: object) -> bool:
    layers = getattr(_installer(), "_CACHED_LAYER", {})
    return any(each.forward is function for each in layers.values())


def _installer() -> Any:
    """The module of `kernels` that loads and installs layers, or None if there is none.

    Its path varies with the version. An unrelated package may also be named `kernels`.
    """
    function = getattr(sys.modules.get("kernels"), "replace_kernel_forward_from_hub", None)
    return function and sys.modules[function.__module__]


def install(undo: contextlib.ExitStack) -> None:
    def load_and_redirect(*args: Any, **kwargs: Any) -> Any:
        layer = load(*args, **kwargs)
        _redirect(layer.forward, undo)
        return layer

    if (installer := _installer()) is None:
        return
    if not {"_get_layer_memoize", "_CACHED_LAYER"} <= vars(installer).keys():
        warn_once("pmpp cannot turn off the Hub kernels of this version of the kernels package")
        return
    load = installer._get_layer_memoize
    undo.enter_context(mock.patch.object(installer, "_get_layer_memoize", load_and_redirect))
    for layer in [*installer._CACHED_LAYER.values()]:
        _redirect(layer.forward, undo)


def _redirect(function: Any, undo: contextlib.ExitStack) -> None:
    if function.__code__ is not (code := _redirecting_code(function)):
        undo.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = code


@functools.cache  # New code at each installation would make Dynamo compile again.
def _redirecting_code(function: Any) -> CodeType:
    """Code for `function` that runs the torch `forward` if the calling thread is in the mode."""
    on_hub = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)

    def choose(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(layer)
        if kind.forward is function or not is_in_mode():  # A Hub class has no other `forward`.
            return on_hub(layer, *args, **kwargs)
        # A kernel that brings its own weights' layout replaces the model's class with its own.
        if kind.__name__ == f"{getattr(kind, 'kernel_layer_name', '')}Layout":
            warn_once(f"{kind.__name__} runs its Hub kernel, since it has no torch forward")
            return on_hub(layer, *args, **kwargs)
        # `Func` wraps a function and holds no state. Given its instance, it would look the Hub's
        # kernel up again under Dynamo.
        return kind.forward(None if kind.__name__ == "Func" else layer, *args, **kwargs)

    return forwarding_code(on_hub, choose)
