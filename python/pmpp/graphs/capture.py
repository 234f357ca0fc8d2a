"""The two watched runs of a function: a rehearsal, which executes it, and the capture."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pmpp.graphs.memory import Memory
from pmpp.graphs.recording import recording
from pmpp.graphs.results import Builder, tensors_in
from pmpp.graphs.signature import Signature, is_capturable
from pmpp.graphs.surroundings import Surroundings
from pmpp.graphs.watch import TRAINING, Watch
from pmpp.torch_private.graphs import mark_written, version

_KEEPS = "keeps a tensor for later, or returns one in an object that cannot be rebuilt"


class Rehearsal(NamedTuple):
    """What a real run shows about capturing calls that differ from it only in addresses."""

    #: None if such calls are simply run: they need a gradient, or do no work on a GPU.
    device: torch.device | None = None
    #: Why the function cannot be captured.
    obstacle: str | None = None
    #: An obstacle that may not happen again, as when a first call fills a cache.
    doubt: str | None = None
    #: Hashes of the ops, and of the Python numbers that they were given.
    ops: int = 0
    numbers: int = 0
    #: Whether no capture has followed yet.
    is_new: bool = True


def rehearse(run: Callable[[], Any], tensors: Sequence[torch.Tensor]) -> tuple[Any, Rehearsal]:
    """Calls `run` and watches it. This also warms up libraries such as cuBLAS for a capture."""
    watch = Watch(tensors, is_captured=False)
    value = watch.run(run)
    if _needs_gradient(tensors, value) or watch.device is None:
        return value, Rehearsal()
    if watch.obstacle is not None:
        is_final = watch.obstacle in TRAINING
        return value, Rehearsal(obstacle=watch.obstacle if is_final else None, doubt=watch.obstacle)
    result = watch.take_apart(value)
    del value
    doubt = _KEEPS if watch.has_kept_tensors(result) else None
    doubt = doubt or ("sets the state of the random generator" if watch.may_seed else None)
    return result.build(tensors), Rehearsal(watch.device, None, doubt, *_digests(watch))


class Capture:
    """Making one captures `run()` and executes nothing; `replay` executes it.

    Arguments are not kept alive: a call that has the same addresses has brought live memory.
    """

    def __init__(
        self,
        run: Callable[[], Any],
        fn: Callable[..., Any],
        call: Signature,
        rehearsal: Rehearsal,
    ) -> None:
        assert rehearsal.device is not None
        tensors, versions = call.tensors, [*map(version, call.tensors)]
        surroundings = Surroundings(fn, call.objects)

        watch = Watch(tensors, is_captured=True)
        with recording(rehearsal.device) as self._graph:
            value = watch.run(run)
        self._graph.replay()  # Now, while `watch` keeps alive the tensors that `run` released.

        #: Why this graph must not be replayed, though its one launch was right.
        self.doubt = watch.obstacle
        self.result: Builder
        if _needs_gradient(tensors, value):
            self.doubt, kept = "needs a gradient", value
            self.result = lambda tensors: kept
            return
        result = watch.take_apart(value)
        del value
        self.result = result.build

        self._bindings = surroundings.bindings(watch.modules)
        ops, numbers = _digests(watch)
        if any(each.has_moved_tensors for each in self._bindings) or watch.has_kept_tensors(result):
            self.doubt = _KEEPS
        elif ops == rehearsal.ops and numbers != rehearsal.numbers:
            self.doubt = "gives its ops a Python number that changes from call to call"

        # `watch` misses a raw kernel launch, so every tensor that `fn` can name counts as used.
        used = [tensor for tensor, _ in watch.outsiders] + result.made
        for bindings in self._bindings:
            used += filter(is_capturable, bindings.tensors())
        written = [tensor for tensor, old in watch.outsiders if version(tensor) != old]
        self._written = [weakref.ref(tensor) for tensor in (*written, *result.made)]
        self._written_arguments = [i for i, t in enumerate(tensors) if version(t) != versions[i]]
        self._checks = [each.is_intact for each in self._bindings if not each.is_empty]
        if used:
            self._checks.append(Memory(used).is_intact)

    def is_intact(self) -> bool:
        """Whether all that the graph uses, beyond its arguments, is as it was."""
        return all([check() for check in self._checks])

    def is_dead(self) -> bool:
        """Whether something that the graph relies on has been freed. Quicker than `is_intact`."""
        return any(bindings.freed for bindings in self._bindings)

    def replay(self, tensors: Sequence[torch.Tensor]) -> Any:
        self._graph.replay()
        written = [tensors[index] for index in self._written_arguments]
        for reference in self._written:
            if (tensor := reference()) is not None:
                written.append(tensor)
        mark_written(written)
        return self.result(tensors)


def _needs_gradient(tensors: Sequence[torch.Tensor], value: Any) -> bool:
    """Such a call cannot be captured, because a replay records nothing for autograd."""
    return any(t.grad_fn is not None for t in tensors if torch.is_grad_enabled()) or any(
        t.requires_grad and (t.grad_fn is not None or torch.is_grad_enabled())
        for t in tensors_in(value)
    )


def _digests(watch: Watch) -> tuple[int, int]:
    return hash(tuple(watch.ops)), hash(tuple(watch.numbers))
