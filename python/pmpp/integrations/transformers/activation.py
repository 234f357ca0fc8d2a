"""Recognises the activation of a block."""

import torch

from pmpp.integrations.transformers.hub_layers import is_hub_forward
from pmpp.torch_private.modules import has_hooks

#: By the class's module and name, so that `transformers` is not imported.
_KNOWN = {
    ("torch.nn.modules.activation", "ReLU"): "relu",
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def activation_of(layer: torch.nn.Module) -> str | None:
    """The op's name for `layer`'s activation, or None if calling it may do anything else.

    A Hub kernel computes the same function. Hooks come and go, so ask at every call.
    """
    is_patched = "forward" in vars(layer) and not is_hub_forward(layer, vars(layer)["forward"])
    if is_patched or has_hooks(layer):
        return None
    return _KNOWN.get((type(layer).__module__, type(layer).__name__))
