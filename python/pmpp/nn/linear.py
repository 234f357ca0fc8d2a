"""`Linear` and `LinearActivation`."""

import pickle
from typing import Any

import torch

from pmpp.nn.product import ACTIVATIONS, is_plain, linear
from pmpp.torch_private.modules import RenamesLoadedKeys, has_hooks, move_output_hooks

#: Marks the pickles in which an `activation` is only an attribute that the user has set.
_NO_ACTIVATION = "_pmpp_no_activation"


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `pmpp.matmul`, with the same arguments and parameters.

    Weights and inputs that the op does not serve, such as quantised or sparse ones, take
    `torch.nn.functional.linear`.
    """

    __module__ = "pmpp.nn"  # The name that pickles hold.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            return torch.ops.pmpp.matmul(input, self.weight.t(), self.bias)
        else:  # TorchScript would compile what follows a return, but skips this.
            return linear(input, self.weight, self.bias, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _NO_ACTIVATION: True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens a pickle of version 0.2.0's `Linear(activation=...)` as a `LinearActivation`."""
        activation = None if state.pop(_NO_ACTIVATION, False) else state.pop("activation", None)
        if activation is None:
            return super().__setstate__(state)
        if type(self).forward is not Linear.forward or "forward" in state:
            raise pickle.UnpicklingError(
                f"pmpp.nn: this {type(self).__name__} has activation={activation!r} and a forward "
                "of its own, so it cannot become a LinearActivation. Save its state_dict() with "
                "pmpp 0.2.0, and load that into a LinearActivation."
            )
        layer = object.__new__(type(self))
        layer.__setstate__(state)
        outer: Any = self  # The rest of the pickle already refers to this object.
        outer.__class__ = LinearActivation
        torch.nn.Module.__init__(outer)
        outer.linear, outer.activation, outer.training = layer, activation, layer.training
        move_output_hooks(layer, outer)

    def __repr__(self) -> str:
        is_ours = type(self).__module__.startswith(("pmpp.", "torch."))  # Not a user's subclass.
        return "pmpp.nn." * is_ours + super().__repr__()


class LinearActivation(RenamesLoadedKeys):
    """A `Linear`, held as `linear`, and then an activation.

    The two are one kernel while the layer is untouched. Once it has a hook, an adapter or a special
    weight, or has been replaced, it is called as usual and the activation is torch's. It also
    loads the state dict of a plain linear layer.

    Args:
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
    """

    __module__ = "pmpp.nn"
    __constants__ = ["activation"]  # noqa: RUF012

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(
                "pmpp.nn.LinearActivation: activation must be one of "
                f"{', '.join(map(repr, ACTIVATIONS))}, not {activation!r}"
            )
        super().__init__()
        self.linear = Linear(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not torch.jit.is_scripting():
            layer = self.linear
            if is_untouched(layer):
                return linear(input, layer.weight, layer.bias, self.activation)
        product = self.linear(input)
        # Spelled out, since TorchScript cannot read a table of functions.
        if self.activation == "relu":
            return torch.nn.functional.relu(product)
        if self.activation == "silu":
            return torch.nn.functional.silu(product)
        approximate = "tanh" if self.activation == "gelu_tanh" else "none"
        return torch.nn.functional.gelu(product, approximate=approximate)

    def renamed_key(self, key: str) -> str:
        name = key.partition(".")[0]
        is_linears = name.startswith(("weight", "bias", "parametrizations"))
        return f"linear.{key}" if is_linears and not hasattr(self, name) else key

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def __repr__(self) -> str:
        return "pmpp.nn." * (type(self) is LinearActivation) + super().__repr__()


def is_untouched(layer: torch.nn.Module) -> bool:
    """Whether calling `layer` does nothing but multiply by its plain weight and add its bias.

    Only then may a fused op read the parameters in place of the call. Ask at every call.
    """
    return (
        type(layer) is Linear
        and "forward" not in layer.__dict__
        and not has_hooks(layer)
        and is_plain(layer.weight)
        and ((bias := layer.bias) is None or is_plain(bias))
    )
