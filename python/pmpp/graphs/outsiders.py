"""The tensors that a captured function uses but was not given and did not make, such as weights."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from pmpp.graphs.signature import is_capturable


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Outsiders(TorchDispatchMode):
    """Finds them while the function runs."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        #: Each with its version before the function used it.
        self.found: list[tuple[torch.Tensor, int]] = []
        #: Whether some op's work was done on the host, where no graph records it.
        self.left_the_gpu = False
        self._known = WeakIdKeyDictionary(dict.fromkeys(given))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # A literal, made by `torch.tensor`.
            self._known[args[0]] = None
            return args[0]
        inputs = tensors_in((args, kwargs))
        if torch.Tag.data_dependent_output in func.tags and any(map(is_capturable, inputs)):
            raise RuntimeError(
                f"pmpp.replay: fn reads a tensor's value on the host (through {func}), "
                "which a CUDA graph cannot do"
            )
        self.found += [(tensor, version(tensor)) for tensor in inputs if tensor not in self._known]
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        self.left_the_gpu |= bool(outputs) and not any(map(is_capturable, outputs))
        self._known.update(dict.fromkeys((*inputs, *outputs)))
        return result


class Outsider:
    """What a graph takes for granted about one such tensor. Does not keep it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage, self._storage_address = weakref.ref(storage), storage.data_ptr()
        self._tensor, self._address = weakref.ref(tensor), tensor.data_ptr()
        self._must_stay_frozen = torch.is_grad_enabled() and not tensor.requires_grad

    def is_intact(self) -> bool:
        storage, tensor = self._storage(), self._tensor()
        if storage is None or storage.data_ptr() != self._storage_address:
            return False
        # Assigning to `.data` moves a tensor, and may leave its old storage alive.
        return tensor is None or (
            tensor.data_ptr() == self._address
            and not (self._must_stay_frozen and tensor.requires_grad)
        )

    def mark_written(self) -> None:
        if (tensor := self._tensor()) is not None:
            torch._C._increment_version((tensor,))
