"""The experts of a mixture-of-experts layer. Importing this adds them to `transformers`."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers.integrations import moe

from pmpp.integrations.transformers.activation import activation_of
from pmpp.nn.product import is_plain
from pmpp.ops.gated.function import gated_matmul
from pmpp.ops.grouped.function import grouped_matmul
from pmpp.torch_private.modules import has_hooks

IMPLEMENTATION = "pmpp"

_KNOWN = (
    ("transformers.models.mixtral.modeling_mixtral", "MixtralExperts"),
    ("transformers.models.qwen3_moe.modeling_qwen3_moe", "Qwen3MoeExperts"),
)
_BEFORE = "_pmpp_experts_before"


class _Before(NamedTuple):
    """The implementation that `fuse` replaced. Unpickling it imports pmpp."""

    implementation: str | None = "grouped_mm"


def fuse(model: torch.nn.Module) -> dict[torch.nn.Module, bool]:
    """A config holds one implementation for all its layers, so one unknown block stops them all."""
    found: list[Any] = [each for each in model.modules() if hasattr(each, "_apply_gate")]
    blocks = [each for each in found if hasattr(each, "config")]
    others = {id(each.config) for each in blocks if not _descends_from_known(each)}
    blocks = [each for each in blocks if id(each.config) not in others]
    for block in blocks:
        if (before := block.config._experts_implementation) != IMPLEMENTATION:
            vars(block)[_BEFORE] = _Before(before)
        vars(block).setdefault(_BEFORE, _Before())
    for block in blocks:
        block.config._experts_implementation_internal = IMPLEMENTATION
    return {each: each in blocks and _fusable_activation(each) is not None for each in found}


def unfuse(module: Any) -> None:
    if (before := vars(module).pop(_BEFORE, None)) is None:
        return
    if module.config._experts_implementation == IMPLEMENTATION:
        module.config._experts_implementation_internal = before.implementation


def _descends_from_known(block: torch.nn.Module) -> bool:
    """Other classes, such as FP8 experts, may look up their `forward` in another registry."""
    return any((kind.__module__, kind.__name__) in _KNOWN for kind in type(block).__mro__)


def _fusable_activation(block: Any) -> str | None:
    """None if the block must run unfused."""
    kind = type(block)
    is_fusable = (
        (kind.__module__, kind.__name__) in _KNOWN
        and kind._apply_gate is moe._default_apply_gate
        and "_apply_gate" not in block.__dict__
        and block.has_gate
        and not (block.has_bias or block.is_transposed or has_hooks(block))
        and is_plain(block.gate_up_proj)
        and is_plain(block.down_proj)
    )
    return activation_of(block.act_fn) if is_fusable else None


def forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Five launches, and no wait for the GPU."""
    activation = _fusable_activation(self)
    if activation is None or not is_plain(hidden_states):
        return _unfused(self)(self, hidden_states, top_k_index, top_k_weights)
    both, down = self.gate_up_proj, self.down_proj
    rows, offsets, places = torch.ops.pmpp._spread_tokens.default(
        _cast(hidden_states, both.dtype), _cast(top_k_index, torch.int64), experts=both.shape[0]
    )
    gate, up = both.chunk(2, 1)  # Before transposing, so that the gradient has the same layout.
    rows = gated_matmul(rows, gate.mT, up.mT, offsets, activation=activation)
    rows = grouped_matmul(rows, down.mT, offsets)
    weights = top_k_weights if top_k_weights.dtype is rows.dtype else top_k_weights.float()
    return _cast(torch.ops.pmpp._combine_rows.default(rows, places, weights), hidden_states.dtype)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # `to` costs a microsecond.


def _unfused(block: Any) -> Any:
    before = block.__dict__.get(_BEFORE, _Before()).implementation
    if before in moe.ALL_EXPERTS_FUNCTIONS:
        return moe.ALL_EXPERTS_FUNCTIONS.get_interface(before, None)  # The mode may pin it.
    theirs: Any = (
        kind for kind in type(block).__mro__ if kind.__module__.startswith("transformers.")
    )
    return inspect.unwrap(next(theirs, type(block)).forward)


moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, forward)
