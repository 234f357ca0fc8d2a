"""The key of a call: what a graph takes for granted about its arguments and torch's settings."""

import dataclasses
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.torch_private.graphs import settings
from pmpp.torch_private.tensors import ORDINARY

_VALUES = frozenset((int, bool, str, type(None), torch.dtype))


class NotCapturable(Exception):
    """A graph cannot stand for this call. The message completes "fn ..."."""


def is_capturable(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is plain GPU memory. A graph would freeze a CPU tensor's values."""
    return (
        type(tensor) in ORDINARY
        and tensor.is_cuda
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def layout(tensor: torch.Tensor) -> Hashable:
    """All but a tensor's address and values."""
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.get_device(),
        tensor.requires_grad,
        tensor.is_neg(),
        tensor.is_conj(),
    )


class Signature:
    """One call's arguments. `form` and `key` keep no tensor, module or other object alive."""

    __slots__ = ("form", "key", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        #: In a fixed order.
        self.tensors: list[torch.Tensor] = []
        #: The arguments that count by identity, and so may change inside.
        self.objects: list[object] = []
        try:
            #: Shared by calls that differ only in their tensors' addresses.
            self.form = (
                *map(self._describe, args),
                self._describe(kwargs) if kwargs else None,
                settings(),
                is_batch_invariant_enabled(),
            )
            self.key = (self.form, *map(torch.Tensor.data_ptr, self.tensors))
        except RuntimeError:
            raise NotCapturable("is given a tensor with no address or no strides") from None

    def _describe(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in ORDINARY:
            self.tensors.append(value)
            return layout(value)
        if kind in _VALUES:
            return kind, value
        if isinstance(value, torch.Tensor):
            raise NotCapturable("is given a tensor subclass")
        if isinstance(value, tuple | list):
            return kind, *map(self._describe, value)
        if isinstance(value, dict):
            return kind, *value, *map(self._describe, value.values())
        if isinstance(value, float | complex):
            return kind, repr(value)  # 0.0 equals -0.0, and NaN does not equal itself.
        if kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            self.objects.append(value)
            return weakref.ref(value), isinstance(value, torch.nn.Module) and value.training
        if hasattr(kind, "__dataclass_fields__"):
            fields = (getattr(value, field.name, None) for field in dataclasses.fields(kind))
            return kind, *map(self._describe, fields)
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"pmpp.replay: an argument of type {kind.__name__} is not hashable; pass "
                "tensors, hashable values, or tuples, lists, dicts and dataclasses of them"
            ) from None
        return kind, value
