"""One captured call, and the memory that has to be in place for it to be replayed."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pmpp.graphs.outsiders import Outsider, Outsiders, version
from pmpp.graphs.signature import is_capturable


class Capture:
    """Making one captures `run()` and executes it once; `replay` executes it again.

    Arguments are not kept alive: a call that has the same addresses has brought live memory.
    """

    def __init__(self, run: Callable[[], Any], tensors: Sequence[torch.Tensor]) -> None:
        versions = [*map(version, tensors)]
        with _capturing(tensors) as self._graph, Outsiders(tensors) as outsiders:
            result = run()
        self._graph.replay()  # While `outsiders` still holds whatever `run` let go of.

        on_gpu = [(tensor, before) for tensor, before in outsiders.found if is_capturable(tensor)]
        #: False if the graph has frozen a value that the function would read again.
        self.is_faithful = not outsiders.left_the_gpu and len(on_gpu) == len(outsiders.found)
        self._outsiders = [Outsider(tensor) for tensor, _ in on_gpu]
        self._written_outsiders = [Outsider(t) for t, before in on_gpu if version(t) != before]
        self._written = [i for i, before in enumerate(versions) if version(tensors[i]) != before]

        leaves, self._tree = pytree.tree_flatten(result)
        self._is_leaf = self._tree.is_leaf()
        positions = {id(tensor): index for index, tensor in enumerate(tensors)}
        #: For each leaf of the result, the argument that it is, or else None and the leaf.
        self._leaves = [
            (positions[id(x)], None) if id(x) in positions else (None, x) for x in leaves
        ]

    def is_intact(self) -> bool:
        """Whether all that the graph uses, beyond its arguments, is as it was."""
        return all(map(Outsider.is_intact, self._outsiders))

    def replay(self, tensors: Sequence[torch.Tensor]) -> Any:
        self._graph.replay()
        if self._written:
            torch._C._increment_version([tensors[index] for index in self._written])
        for outsider in self._written_outsiders:
            outsider.mark_written()
        return self.result(tensors)

    def result(self, tensors: Sequence[torch.Tensor]) -> Any:
        leaves = [leaf if index is None else tensors[index] for index, leaf in self._leaves]
        return leaves[0] if self._is_leaf else pytree.tree_unflatten(leaves, self._tree)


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
