"""The dispatcher, for ops that behave as built-in ones do. `torch.library` stops short of these."""

from typing import Any

import torch

Overload = torch._ops.OpOverload

#: Unlike `torch.autocast(enabled=False)`, it covers all devices and costs under a microsecond.
no_autocast = torch._C._DisableAutocast
#: How a kernel on the Autograd key hands a call on.
below_autograd = torch._C._AutoDispatchBelowAutograd

_DEVICE_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
_device_is_next: dict[int, bool] = {}


def call_at_key(overload: Overload, key: torch.DispatchKey, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one kernel, so that modes above it do not see the call a second time."""
    return overload._op_dk(key, *args, **kwargs)


def is_device_next(keys: torch.DispatchKeySet) -> bool:
    """Whether nothing stands between autograd and the device's kernel in a call with `keys`."""
    word = keys.raw_repr()
    if word not in _device_is_next:
        below = keys & torch._C._after_autograd_keyset
        _device_is_next[word] = below.highestPriorityTypeId() in _DEVICE_KEYS
    return _device_is_next[word]


def parse_arguments(text: str) -> list[torch.Argument]:
    """The arguments of a schema, by the parser that the dispatcher uses."""
    return torch._C.parse_schema(f"op({text}) -> ()").arguments
