"""`convert` and `revert`."""

import logging
from collections.abc import Iterable
from typing import Protocol, TypeVar

import torch

from pmpp.nn.classes import change_class
from pmpp.nn.linear import Linear
from pmpp.nn.product import is_served
from pmpp.nn.wrappers import rebind

_Model = TypeVar("_Model", bound=torch.nn.Module)

_LOGGER = logging.getLogger("pmpp.nn")

#: An encoder layer takes its fast path, which calls none of its layers, only if this is not zero.
_FAST_PATH = "activation_relu_or_gelu"
_FAST_PATH_BEFORE = "_pmpp_fast_path"


class Fuser(Protocol):
    """Fuses one kind of block of another library."""

    def fuse(self, model: torch.nn.Module) -> dict[torch.nn.Module, bool]:
        """Returns each block of this kind in `model`, and whether a call of it now runs fused."""

    def unfuse(self, module: torch.nn.Module) -> None:
        """Undoes `fuse`, if `module` is one of its blocks."""


#: `pmpp.integrations` adds to this.
FUSERS: list[Fuser] = []


def convert(model: _Model, *, fuse: bool = False) -> _Model:
    """Makes each `torch.nn.Linear` in `model` a `pmpp.nn.Linear`, in place, and returns `model`.

    Only the layers' class changes, so parameters, tied weights, hooks, optimizers and `state_dict`
    keys stay as they were. Subclasses of `torch.nn.Linear` are left alone. The logger `pmpp.nn`
    says, at level INFO, what share of the model's product weights was reached.

    Args:
        fuse: also runs the gated MLPs and the experts of a Hugging Face model on
            `pmpp.gated_matmul` and `pmpp.grouped_matmul`. A block runs as it did whenever one of
            its layers has a hook, an adapter or a special weight. The log counts the fused blocks.
    """
    _check_model("convert", model)
    if not isinstance(fuse, bool):
        raise TypeError(f"pmpp.nn.convert: fuse is {fuse!r}, not a bool")
    reached: list[torch.Tensor] = []
    for module in model.modules():
        change_class(module, torch.nn.Linear, Linear)
        if isinstance(module, Linear) and rebind(module, torch.nn.Linear):
            reached += filter(is_served, module.parameters())
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            vars(module).setdefault(_FAST_PATH_BEFORE, getattr(module, _FAST_PATH))
            setattr(module, _FAST_PATH, 0)
    blocks = {}
    for fuser in FUSERS if fuse else ():
        blocks.update(fuser.fuse(model))
    fused = [block for block, is_fused in blocks.items() if is_fused]
    reached += (weight for block in fused for weight in block.parameters(recurse=False))
    count = f", and fused {len(fused)} of its {len(blocks)} gated MLPs and expert blocks"
    _LOGGER.info(f"pmpp.nn.convert reached {_share(model, reached)}{count if fuse else ''}")
    return model


def revert(model: _Model) -> _Model:
    """Makes each `pmpp.nn.Linear` in `model` a `torch.nn.Linear`, in place, and returns `model`.

    This undoes `convert`, for tools that match exact types.
    """
    _check_model("revert", model)
    for module in model.modules():
        if change_class(module, Linear, torch.nn.Linear):
            rebind(module, Linear)
        for fuser in FUSERS:
            fuser.unfuse(module)
        if _FAST_PATH_BEFORE in vars(module):
            setattr(module, _FAST_PATH, vars(module).pop(_FAST_PATH_BEFORE))
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"pmpp.nn.{function}: model must be a torch.nn.Module, not {type(model)}")


def _share(model: torch.nn.Module, reached: Iterable[torch.Tensor]) -> str:
    """A product's weight is any parameter with two or more axes, unless it is only looked up."""
    sizes = {
        id(weight): weight.numel()
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        for weight in module.parameters(recurse=False)
        if not torch.nn.parameter.is_lazy(weight) and weight.dim() > 1
    }
    count, total = sum(sizes.get(key, 0) for key in {*map(id, reached)}), sum(sizes.values())
    return f"{count / max(total, 1):.1%} of the model's product weights ({count:,} of {total:,})"
