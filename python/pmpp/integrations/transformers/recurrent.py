"""In the mode, a model's recurrent layers run on pmpp's kernels, or warn that they do not.

Each model's module has its own copy of the functions that kernels may replace. The mode swaps
those of the modules that are loaded, and of any that is imported while it is on.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from pmpp.integrations.transformers.mode import is_in_mode, warn_once
from pmpp.integrations.transformers.recurrent_functions import POSITIONS, REPLACEMENTS, STEP_LIMITS
from pmpp.nn.product import is_plain
from pmpp.ops.recurrence.cuda import DTYPES
from pmpp.torch_private.tracers import constant_when_compiled

MODULE = "transformers.modeling_utils"

#: The recurrent layers that have no such function.
_UNCOVERED = re.compile(r"(RwkvSelfAttention|[mx]LSTMLayer|Rglru|LightningAttention)$")
#: The modules on the way to such a function. Some models give their layers no positions.
_CALLERS = "Model", "Layer", "Block", "Mixer"


def install(undo: contextlib.ExitStack) -> None:
    base, done = sys.modules[MODULE].PreTrainedModel, set()
    announce = base.__init_subclass__.__func__

    def patch_module_of(model: type) -> None:
        module = sys.modules.get(model.__module__)
        for owner, name, value in _patches(module) if module else ():
            if (owner, name) not in done:
                done.add((owner, name))
                undo.enter_context(mock.patch.object(owner, name, value))

    def announce_and_patch(model: type, *args: Any, **kwargs: Any) -> None:
        announce(model, *args, **kwargs)
        patch_module_of(model)  # A module defines its last model after its layers.

    hook: Any = classmethod(announce_and_patch)
    undo.enter_context(mock.patch.object(base, "__init_subclass__", hook))
    for model in {each.__module__: each for each in base.__subclasses__()}.values():
        patch_module_of(model)


def _patches(module: ModuleType) -> list[tuple[Any, str, Any]]:
    members = vars(module)
    found: list[tuple[Any, str, Any]] = [
        (module, name, _replacement(f"{module.__name__}.{name}", members[name], ours))
        for name, ours in REPLACEMENTS.items()
        if name in members
    ]
    is_recurrent = bool(found)
    for name, layer in members.items():
        if isinstance(layer, type) and layer.__module__ == module.__name__:
            if _UNCOVERED.search(name):
                found.append((layer, "__call__", _warning_call(layer)))
            elif is_recurrent and name.endswith(_CALLERS) and _passes_on(layer):
                found.append((layer, "__call__", _informed_call(layer)))
    return found


@functools.cache
def _passes_on(layer: Any) -> bool:
    if not issubclass(layer, torch.nn.Module):
        return False
    parameters = inspect.signature(layer.forward).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


@constant_when_compiled
def _serves(device_type: str) -> bool:
    from pmpp.invariance import install as mode  # Importing pmpp does not load the routes.

    return device_type == mode.DEVICE_TYPE and is_in_mode()


@constant_when_compiled
def _has_kernels(device_type: str) -> bool:
    from pmpp.invariance.native import has_library

    return device_type != "cuda" or has_library(device_type)


@functools.cache  # A new wrapper at each installation would make Dynamo compile again.
def _replacement(name: str, own: Callable[..., Any], ours: Callable[..., Any]) -> Any:
    def choose(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()))
        if _serves(x.device.type):
            is_taken = x.dtype in DTYPES and is_plain(x) and _has_kernels(x.device.type)
            if is_taken and (result := ours(*args, **kwargs)) is not NotImplemented:
                return result
            warn_once(f"pmpp has no kernel for this call of the recurrent layer's {name}")
        return own(*args, **kwargs)

    return choose


@functools.cache
def _warning_call(kind: Any) -> Callable[..., Any]:
    call = kind.__call__

    def warn_and_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_in_mode():
            warn_once(f"pmpp has no kernel for the recurrent layer {kind.__name__}")
        return call(layer, *args, **kwargs)

    return warn_and_call


@functools.cache
def _informed_call(kind: Any) -> Callable[..., Any]:
    """Passes on two things that the library keeps from the functions."""
    call, names = kind.__call__, list(inspect.signature(kind.forward).parameters)[1:]

    def inform_and_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_in_mode():
            # Positions show where packed sequences start, unless there is a mask for padding.
            # The outermost module decides, since layers get that mask under many names.
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            positions, mask = given.get("position_ids"), given.get("attention_mask")
            if positions is not None and POSITIONS not in kwargs:
                if isinstance(mask, dict) or getattr(mask, "ndim", 0) == 2:
                    kwargs[POSITIONS] = None
                elif positions.dim() == 2:
                    kwargs[POSITIONS] = positions
            # Mamba-2 limits its time step in prefill, and so decode must too.
            if "time_step_limit" in vars(layer):
                kwargs[STEP_LIMITS] = layer.time_step_limit
        return call(layer, *args, **kwargs)

    return inform_and_call
