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
        state.add(request)
        # In a backward pass the mode stays to its end, so the region's gradients follow it too.
        stays = checkpoints.is_in_backward()
        try:
            return self._function(*args, **kwargs)
        except Exception as error:
            stays = stays and isinstance(error, checkpoints.StopRecomputation)
            raise
        finally:
            if stays:
                _withdraw_after_backward(request)
            else:
                state.withdraw(request)


def _withdraw_after_backward(request: state.Request) -> None:
    end = functools.partial(state.withdraw, request)
    checkpoints.after_backward(end)
    weakref.finalize(end, state.withdraw, request)  # A pass that fails only drops `end`.


def _remembering(name: str) -> property:
    def write(region: object, function: Callable[..., Any]) -> None:
        vars(region)[name] = _Recomputation(function, state.is_batch_invariant_enabled())

    def read(region: object) -> _Recomputation:
        stored = vars(region)[name]
        # A bare function was stored while no thread was in the mode.
        return stored if isinstance(stored, _Recomputation) else _Recomputation(stored, False)

    return property(read, write)
