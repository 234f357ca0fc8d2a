"""The gated MLP. `transformers` has a class of its own for it in each model."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pmpp.integrations.transformers.activation import activation_of
from pmpp.nn.autocast import transposed
from pmpp.nn.classes import change_class
from pmpp.nn.linear import is_untouched
from pmpp.nn.product import is_plain
from pmpp.nn.wrappers import rebind
from pmpp.ops.gated.function import gated_matmul


def fuse(model: torch.nn.Module) -> dict[torch.nn.Module, bool]:
    blocks: list[Any] = [each for each in model.modules() if hasattr(each, "gate_proj")]
    found = {}
    for block in blocks:
        change_class(block, kind := type(block), _fused_class_of(kind))
        found[block] = (
            issubclass(type(block), FusedMlp)
            and rebind(block, kind)
            and bool(_fusable_activation(block, block.gate_proj, block.up_proj, block.down_proj))
        )
    return found


def unfuse(module: torch.nn.Module) -> None:
    if isinstance(module, FusedMlp):
        fused = _fused_base(type(module))
        if change_class(module, fused, fused.known_class):
            rebind(module, fused)


class FusedMlp:
    """The first base of a class that `_fused_class` makes. The second is the model's own."""

    #: The model's class, and its `forward` as it was when it was recognised.
    known_class: type[torch.nn.Module]
    known_forward: Callable[..., torch.Tensor]

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        activation = _fusable_activation(self, gate, up, down)
        if activation is None or not is_plain(x):
            return super().forward(x)  # type: ignore[misc]
        weights = transposed(gate.weight), transposed(up.weight)
        return down.forward(gated_matmul(x, *weights, activation=activation))

    def __reduce_ex__(self: Any, protocol: object) -> tuple[Any, ...]:
        """A class that is made on demand cannot be pickled by its name."""
        return _new, (_fused_base(type(self)).known_class,), self.__getstate__()

    def __repr__(self) -> str:
        return "fused " + super().__repr__()


def _fusable_activation(block: Any, gate: Any, up: Any, down: Any) -> str | None:
    """None if the block must run unfused. The caller has the layers, which are slow to look up."""
    is_fusable = (
        block.known_class.forward is block.known_forward
        and is_untouched(gate)
        and is_untouched(up)
        and is_untouched(down)
        and gate.bias is None
        and up.bias is None
    )
    return activation_of(block.act_fn) if is_fusable else None


def _known(self: Any, x: torch.Tensor) -> torch.Tensor:
    """Only a `forward` that compiles to the same bytecode as this function is fused."""
    result = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    return result


def _instructions(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_argcount)


def _is_gated_mlp(kind: type[torch.nn.Module]) -> bool:
    is_theirs = kind.__module__.startswith("transformers.models.")
    return is_theirs and _instructions(kind.forward) == _instructions(_known)


def _fused_class_of(kind: Any) -> type[torch.nn.Module]:
    return _fused_class(kind, kind.forward) if _is_gated_mlp(kind) else kind


@functools.cache
def _fused_class(kind: type, forward: Callable[..., torch.Tensor]) -> Any:
    """The class keeps its name, since FSDP and accelerate find a model's blocks by name."""
    members = {"__module__": __name__, "known_class": kind, "known_forward": staticmethod(forward)}
    return type(kind.__name__, (FusedMlp, kind), members)


def _fused_base(kind: type) -> Any:
    """The class from `_fused_class` that `kind` is or derives from."""
    return next(each for each in kind.__mro__ if FusedMlp in each.__bases__)


def _new(kind: type[torch.nn.Module]) -> torch.nn.Module:
    return object.__new__(_fused_class_of(kind))
