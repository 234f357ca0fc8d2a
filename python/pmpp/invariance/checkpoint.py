"""Recomputes a checkpointed region in the mode that its forward ran in."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from pmpp.invariance import state
from pmpp.torch_private import checkpoints


def install(undo: contextlib.ExitStack) -> None:
    for owner, name in checkpoints.RECOMPUTING_ATTRIBUTES:
        setattr(owner, name, _remembering(name))
        undo.callback(delattr, owner, name)


class _Recomputation:
    """A region's function, with the mode of its forward. It keeps working after the mode ends."""

    def __init__(self, function: Callable[..., Any], enabled: bool) -> None:
        self._function, self._enabled = function, enabled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = state.Request(self._enabled, is_block=True, is_local=not self._enabled)
        end = functools.partial(state.withdraw, state.add(request))
        if checkpoints.is_in_backward():
            # The mode stays for the rest of the pass, so the region's gradients follow it too.
            checkpoints.after_backward(end)
            weakref.finalize(end, state.withdraw, request)  # A failed pass only drops `end`.
            del end  # An exception's traceback would keep it.
            return self._function(*args, **kwargs)
        try:
            return self._function(*args, **kwargs)
        finally:
            end()


def _remembering(name: str) -> property:
    def write(region: object, function: Callable[..., Any]) -> None:
        vars(region)[name] = _Recomputation(function, state.is_batch_invariant_enabled())

    def read(region: object) -> _Recomputation:
        stored = vars(region)[name]
        # A bare function was stored while no thread was in the mode.
        return stored if isinstance(stored, _Recomputation) else _Recomputation(stored, False)

    return property(read, write)
