"""One captured call, and the memory that has to be in place for it to be replayed."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from pmpp.graphs.signature import is_capturable


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Outsiders(TorchDispatchMode):
    """Finds the tensors that code uses but was not given and did not make, such as weights."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.found: list[torch.Tensor] = []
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
        self.found += [tensor for tensor in inputs if tensor not in self._known]
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        self.left_the_gpu |= bool(outputs) and not any(map(is_capturable, outputs))
        self._known.update(dict.fromkeys((*inputs, *outputs)))
        return result


class Capture:
    """Making one captures `run()` and executes it once; `replay` executes it again.

    Arguments are not kept alive: a call that has the same addresses has brought live memory.
    """

    def __init__(self, run: Callable[[], Any], tensors: Sequence[torch.Tensor]) -> None:
        versions = _versions(tensors)
        with _capturing(tensors) as self._graph, Outsiders(tensors) as outsiders:
            result = run()
        self._graph.replay()  # While `outsiders` still holds whatever `run` let go of.

        #: False if the graph has frozen a value that the function would read again.
        self.is_faithful = not outsiders.left_the_gpu and all(map(is_capturable, outsiders.found))
        self._storages = [
            (weakref.ref(storage), storage.data_ptr())
            for storage in (t.untyped_storage() for t in outsiders.found if is_capturable(t))
        ]
        after = _versions(tensors)
        self._written = [i for i, version in enumerate(versions) if version != after[i]]

        leaves, self._tree = pytree.tree_flatten(result)
        self._is_leaf = self._tree.is_leaf()
        positions = {id(tensor): index for index, tensor in enumerate(tensors)}
        #: For each leaf of the result, the argument that it is, or else None and the leaf.
        self._leaves = [
            (positions[id(x)], None) if id(x) in positions else (None, x) for x in leaves
        ]

    def is_intact(self) -> bool:
        """Whether all the memory that the graph uses, beyond its arguments, is where it was."""
        for reference, address in self._storages:
            storage = reference()
            if storage is None or storage.data_ptr() != address:
                return False
        return True

    def replay(self, tensors: Sequence[torch.Tensor]) -> Any:
        self._graph.replay()
        if self._written:
            torch._C._increment_version([tensors[index] for index in self._written])
        return self.result(tensors)

    def result(self, tensors: Sequence[torch.Tensor]) -> Any:
        leaves = [leaf if index is None else tensors[index] for index, leaf in self._leaves]
        return leaves[0] if self._is_leaf else pytree.tree_unflatten(leaves, self._tree)


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


@contextlib.contextmanager
def _capturing(tensors: Sequence[torch.Tensor]) -> Iterator[torch.cuda.CUDAGraph]:
    stream = _side_stream(tensors[0].get_device() if tensors else torch.cuda.current_device())
    # The outer context puts the caller's stream and device back even if the capture fails.
    with torch.cuda.stream(stream), contextlib.ExitStack() as stack:
        if gc.isenabled():  # Collecting some other graph would spoil the capture.
            gc.disable()
            stack.callback(gc.enable)
        # A capture makes generator state that all graphs share, in inference mode or out of it.
        with torch.inference_mode(False):
            graph = torch.cuda.CUDAGraph()
            capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            stack.enter_context(capturing)
        yield graph


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
