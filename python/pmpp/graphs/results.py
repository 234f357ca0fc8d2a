"""A function's result, taken apart so that each replay can put it together again."""

import copy
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pmpp.graphs.signature import is_capturable
from pmpp.torch_private.graphs import flatten, unflatten

#: Gives a result, or a part of it, from a call's tensor arguments.
Builder = Callable[[Sequence[torch.Tensor]], Any]


def builder(value: Any, of_tensor: Callable[[torch.Tensor], Builder]) -> Builder:
    """Builds `value` in new containers, so that what a caller does to them does not last."""
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    leaves, tree = flatten(value)
    if not tree.is_leaf():
        parts = [builder(leaf, of_tensor) for leaf in leaves]
        return lambda given: unflatten([part(given) for part in parts], tree)
    if dataclasses.is_dataclass(type(value)):
        return _dataclass_builder(value, of_tensor)
    return lambda given: value


def _dataclass_builder(value: Any, of_tensor: Callable[[torch.Tensor], Builder]) -> Builder:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    fields = {name: builder(getattr(value, name), of_tensor) for name in names}
    blank = _replace(value, dict.fromkeys(names))
    return lambda given: _replace(blank, {name: part(given) for name, part in fields.items()})


def _replace(value: Any, fields: dict[str, Any]) -> Any:
    """Unlike `dataclasses.replace`, runs none of the class's own code."""
    value = copy.copy(value)
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    builder(value, lambda tensor: found.append(tensor) or len)  # type: ignore[func-returns-value]
    return found


class Result:
    """Holds no argument, and only an alias of each tensor that the function made.

    If such a tensor outlives the function's own result, the function has stored it elsewhere.
    """

    def __init__(
        self, value: Any, given: Sequence[torch.Tensor], is_made: Callable[[torch.Tensor], bool]
    ) -> None:
        #: The tensors that the function made, which every replay overwrites.
        self.made: list[torch.Tensor] = []
        builders: dict[int, Builder] = {}
        for index, tensor in enumerate(given):
            builders[id(tensor)] = lambda given, index=index: given[index]  # type: ignore[misc]

        def of_tensor(tensor: torch.Tensor) -> Builder:
            if id(tensor) not in builders:
                builders[id(tensor)] = (
                    self._of_made(tensor) if is_made(tensor) else _of_other(tensor, given)
                )
            return builders[id(tensor)]

        self.build = builder(value, of_tensor)

    def _of_made(self, tensor: torch.Tensor) -> Builder:
        original, alias = weakref.ref(tensor), tensor.detach()
        self.made.append(alias)
        return lambda given: alias if (kept := original()) is None else kept


def _of_other(tensor: torch.Tensor, given: Sequence[torch.Tensor]) -> Builder:
    """A view of an argument is made anew, so that the argument's memory can be freed."""
    for index, base in enumerate(given):
        if _is_plain_view(tensor, base):
            return _view_builder(index, tensor, tensor.storage_offset() - base.storage_offset())
    return lambda given: tensor


def _is_plain_view(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    def kind(x: torch.Tensor) -> tuple[Any, ...]:
        return id(x.untyped_storage()), x.dtype, x.is_neg(), x.is_conj(), x.requires_grad

    return is_capturable(tensor) and kind(tensor) == kind(base)


def _view_builder(index: int, view: torch.Tensor, offset: Any) -> Builder:
    shape, strides = view.shape, view.stride()
    return lambda given: given[index].as_strided(
        shape, strides, given[index].storage_offset() + offset
    )
