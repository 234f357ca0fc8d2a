"""What taking over torch's own ops needs, and torch offers no public way to do."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._library.simple_registry import singleton
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor

from pmpp.torch_private.dispatch import Overload
from pmpp.torch_private.tensors import STAND_INS
from pmpp.torch_private.tracers import TracingMode

#: The format that torch's convolutions and norm layers infer from a tensor's strides.
memory_format_of = suggest_memory_format

#: Assigning to `torch.backends.cudnn.deterministic` raises once a program has frozen the flags.
set_cudnn_deterministic = torch._C._set_cudnn_deterministic

has_own_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

_ORDINARY = (torch.Tensor, torch.nn.Parameter, *STAND_INS)


def handles_own_ops(value: object) -> bool:
    """Whether this is a tensor subclass, such as DTensor, that says itself what each op means."""
    kind: Any = type(value)
    return (
        kind not in _ORDINARY
        and isinstance(value, torch.Tensor)
        and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it stands for a value on its way into a compiled graph."""
    return isinstance(tensor, FunctionalTensor)


def is_symbolic(tensor: torch.Tensor) -> bool:
    """Whether any of its sizes or strides, or its offset, is a symbol of the compiler's."""
    return tensor._has_symbolic_sizes_strides


def runs(overload: Overload, key: str) -> bool:
    """Whether torch has a kernel for this op at this dispatch key."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), key)


def kernels_of(names: Iterable[str]) -> list[Overload]:
    """Each form of these ops that has a CUDA kernel of its own, or else the default form."""
    found: list[Overload] = []
    for packet in filter(None, (getattr(torch.ops.aten, name, None) for name in names)):
        forms = [getattr(packet, name) for name in packet.overloads()]
        found += [each for each in forms if has_own_kernel(each.name(), "CUDA")] or [packet.default]
    return found


def add_tracing_rule(overload: Overload, rule: Callable[..., Any]) -> Callable[[], None]:
    """`rule` meets the op below autograd, on its way into a compiled graph. Returns its undoing.

    `torch.library.register_torch_dispatch` would double the time to turn the mode on.
    """
    rules = singleton.find(overload._name).torch_dispatch_rules
    return rules.register(TracingMode, rule).destroy


def remove(library: torch.library.Library) -> None:
    """Takes back all that `library` registered. Dropping it would wait for the collector."""
    library._destroy()


def forget_dispatch(overloads: Iterable[Overload]) -> None:
    """Tracers remember which key serves an op, and a new kernel does not tell them."""
    for overload in overloads:
        overload._dispatch_cache.clear()
