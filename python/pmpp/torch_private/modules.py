"""What the layers have to know about modules and tensors, and torch does not publish."""

from typing import Any

import torch
from torch.nn.modules import module as _module


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs a hook, its own or a global one. No public call lists them."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or (
            _module._global_forward_pre_hooks
            and any(map(_may_interfere, _module._global_forward_pre_hooks.values()))
        )
    )


def _may_interfere(hook: object) -> bool:
    return not getattr(hook, "only_observes", False)  # As the hook of `pmpp.replay` does.


def move_output_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Moves the hooks that see a module's output, or its gradient, to a module that has none."""
    for name in vars(target):
        if name.startswith(("_forward_hooks", "_backward_", "_is_full_backward_hook")):
            vars(source)[name], vars(target)[name] = vars(target)[name], vars(source)[name]


class RenamesLoadedKeys(torch.nn.Module):
    """Loads a state dict whose keys have other names. A public hook would go into each pickle."""

    def renamed_key(self, key: str) -> str:
        raise NotImplementedError

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            if (renamed := prefix + self.renamed_key(key.removeprefix(prefix))) not in state_dict:
                state_dict[renamed] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def allows_saved_tensor_hooks() -> bool:
    """`torch.func` and others may turn them off. In public, that shows only as an error."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def jagged_like(jagged: Any, values: torch.Tensor) -> torch.Tensor:
    """`jagged` with other values. Its ragged axis and cached lengths have no public getters."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged.lengths(),
        jagged_dim=jagged._ragged_idx,
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )
