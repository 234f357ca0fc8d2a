"""Activation checkpointing restores autocast and the random state, and has no hook for more."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame, _StopRecomputationError

#: Raised inside a region once all that backward needs has been recomputed. It is no failure.
StopRecomputation = _StopRecomputationError

#: The classes whose objects stand for a checkpointed region, reentrant or not. Each is given the
#: function that recomputes the region, under this name, at the time of the forward call.
RECOMPUTING_ATTRIBUTES: tuple[tuple[Any, str], ...] = (
    (CheckpointFunction._backward_cls, "run_function"),  # type: ignore[attr-defined]
    (_CheckpointFrame, "recompute_fn"),
)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` at the end of the running backward pass, if that succeeds."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
