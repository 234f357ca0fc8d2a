"""The tensors that a graph uses beyond its arguments. None of them is kept alive."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from pmpp.graphs.signature import layout
from pmpp.torch_private.graphs import layout_check


class _Place:
    """A tensor's address and layout."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage, self._storage_address = weakref.ref(storage), storage.data_ptr()
        self.tensor, self._address = weakref.ref(tensor), tensor.data_ptr()
        self._layout = layout(tensor)

    def is_intact(self) -> bool:
        storage, tensor = self._storage(), self.tensor()
        if storage is None or storage.data_ptr() != self._storage_address:
            return False
        # Assigning to `.data` changes a tensor, and may leave its old storage alive.
        return tensor is None or (
            tensor.data_ptr() == self._address and layout(tensor) == self._layout
        )


class Memory:
    """A model has hundreds of weights, so those that were found intact are then checked in bulk."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._places = [_Place(tensor) for tensor in {id(t): t for t in tensors}.values()]
        self._prepare_bulk_check()

    def is_intact(self) -> bool:
        references, have_layouts, addresses, others = self._bulk
        tensors: list[Any] = [tensor() for tensor in references]
        if have_layouts(*tensors) and [*map(torch.Tensor.data_ptr, tensors)] == addresses:
            return all(map(_Place.is_intact, others))
        if is_intact := all(map(_Place.is_intact, self._places)):
            self._prepare_bulk_check()
        return is_intact

    def _prepare_bulk_check(self) -> None:
        """A temporary alias, such as `weight.data`, has been freed, so its storage is checked."""
        tensors = [tensor for place in self._places if (tensor := place.tensor()) is not None]
        self._bulk = (
            [*map(weakref.ref, tensors)],
            layout_check(tensors),
            [*map(torch.Tensor.data_ptr, tensors)],
            [place for place in self._places if place.tensor() is None],
        )
