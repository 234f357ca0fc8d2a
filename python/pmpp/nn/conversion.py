"""`convert` and `revert`."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from pmpp.nn.fusing import mlp
from pmpp.nn.linear import Linear
from pmpp.nn.product import is_served
from pmpp.nn.wrappers import rebind

_Model = TypeVar("_Model", bound=torch.nn.Module)

_LOGGER = logging.getLogger("pmpp.nn")

#: An encoder layer takes its fast path, which calls none of its layers, only if this is not zero.
_FAST_PATH = "activation_relu_or_gelu"
_FAST_PATH_BEFORE = "_pmpp_fast_path"


def convert(model: _Model, *, fuse: bool = False) -> _Model:
    """Makes each `torch.nn.Linear` in `model` a `pmpp.nn.Linear`, in place, and returns `model`.

    Only the layers' class changes, so parameters, tied weights, hooks, optimizers and `state_dict`
    keys stay as they were. Subclasses of `torch.nn.Linear` are left alone. The logger `pmpp.nn`
    says, at level INFO, what share of the model's product weights was reached.

    Args:
        fuse: also runs the gated MLPs and the experts of `transformers` models on
            `pmpp.gated_matmul` and `pmpp.grouped_matmul`. A block runs as it did whenever one of
            its layers has a hook, an adapter or a special weight.
    """
    _check_model("convert", model)
    if not isinstance(fuse, bool):
        raise TypeError(f"pmpp.nn.convert: fuse is {fuse!r}, not a bool")
    reached: list[torch.Tensor] = []
    for module in model.modules():
        _change_class(module, torch.nn.Linear, Linear)
        if isinstance(module, Linear) and rebind(module, torch.nn.Linear):
            reached += filter(is_served, module.parameters())
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            vars(module).setdefault(_FAST_PATH_BEFORE, getattr(module, _FAST_PATH))
            setattr(module, _FAST_PATH, 0)
        if fuse and _change_class(module, kind := type(module), mlp.fused_class(kind)):
            rebind(module, kind)
    if fuse and "transformers.integrations.moe" in sys.modules:
        from pmpp.nn.fusing import experts

        reached += experts.fuse(model)
    _log_share(model, reached)
    return model


def revert(model: _Model) -> _Model:
    """Makes each `pmpp.nn.Linear` in `model` a `torch.nn.Linear`, in place, and returns `model`.

    This undoes `convert`, for tools that match exact types.
    """
    _check_model("revert", model)
    for module in model.modules():
        if _change_class(module, Linear, torch.nn.Linear):
            rebind(module, Linear)
        elif mlp.FusedMlp in type(module).__mro__:
            fused = mlp.fused_base(type(module))
            if _change_class(module, fused, fused.__bases__[1]):
                rebind(module, fused)
        elif experts := sys.modules.get("pmpp.nn.fusing.experts"):
            experts.unfuse(module)
        if _FAST_PATH_BEFORE in vars(module):
            setattr(module, _FAST_PATH, vars(module).pop(_FAST_PATH_BEFORE))
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"pmpp.nn.{function}: model must be a torch.nn.Module, not {type(model)}")


def _change_class(module: torch.nn.Module, old: type, new: type) -> bool:
    kind = _with_base(type(module), old, new)
    if changes := kind is not type(module):
        module.__class__ = kind
        # `pmpp.replay`, and Dynamo in torch 2.11, look at a class only after a write to the object.
        vars(module)["__class__"] = kind
        del vars(module)["__class__"]
    return changes


def _with_base(kind: type, old: type, new: type) -> Any:
    """`new` for `old`, and likewise beneath the classes that torch generates around a module.

    Parametrizations and `fully_shard` make those. Copies share them, so they are made anew.
    """
    if kind is old:
        return new
    is_generated = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind
    if not (is_generated and kind.__module__.startswith("torch.") and issubclass(kind, old)):
        return kind
    bases = tuple(_with_base(base, old, new) for base in kind.__bases__)
    return kind if bases == kind.__bases__ else type(kind.__name__, bases, dict(vars(kind)))


def _log_share(model: torch.nn.Module, reached: Iterable[torch.Tensor]) -> None:
    """A product's weight is any parameter with two or more axes, unless it is only looked up."""
    sizes = {
        id(weight): weight.numel()
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        for weight in module.parameters(recurse=False)
        if not torch.nn.parameter.is_lazy(weight) and weight.dim() > 1
    }
    count, total = sum(sizes.get(key, 0) for key in {*map(id, reached)}), sum(sizes.values())
    _LOGGER.info(
        f"pmpp.nn.convert reached {count / max(total, 1):.1%} of the model's product weights "
        f"({count:,} of {total:,})"
    )
