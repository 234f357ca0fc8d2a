"""`pmpp.batch_invariant`, as a context manager, a decorator and a plain call."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pmpp.invariance import state

_Function = TypeVar("_Function", bound=Callable[..., Any])


class batch_invariant:
    """Gives a sequence's outputs the same bits in any batch, with any padding, in any model.

    While the mode is on, torch's products, reductions and attention run on pmpp's kernels for CUDA
    tensors in fp16, bf16 and fp32. What it cannot cover runs on torch, with one warning.

    Like `torch.set_grad_enabled`, this is a context manager, a decorator or a plain call. Unlike
    it, it holds for all threads of the process, apart from those inside a block of their own.

    Args:
        enabled: whether to turn the mode on or off.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            hint = "; as a decorator, write @pmpp.batch_invariant()" if callable(enabled) else ""
            raise TypeError(f"pmpp.batch_invariant: enabled is {enabled!r}, not a bool{hint}")
        self._enabled = enabled
        self._call: state.Request | None = state.add(state.Request(enabled))
        self._blocks: list[state.Request] = []

    def __enter__(self) -> None:
        self._blocks.append(state.add(state.Request(self._enabled, is_block=True), self._call))
        self._call = None

    def __exit__(self, *exception: object) -> None:
        # Several threads may share this object. A generator's block may end on another thread.
        own = [each for each in self._blocks if each.thread is threading.current_thread()]
        request = (own or self._blocks)[-1]
        self._blocks.remove(request)
        state.withdraw(request)

    def __call__(self, function: _Function) -> _Function:
        if self._call is not None:
            state.withdraw(self._call)
            self._call = None
        return cast(_Function, functools.wraps(function)(_scoped(function, self._enabled)))


def _scoped(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with batch_invariant(enabled):
            return function(*args, **kwargs)

    async def wait(*args: Any, **kwargs: Any) -> Any:
        with batch_invariant(enabled):
            return await function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        """The caller's own mode is back while the generator is suspended."""
        generator = function(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with batch_invariant(enabled):
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:
                resume, value = generator.throw, error

    if inspect.isgeneratorfunction(function):
        return generate
    return wait if inspect.iscoroutinefunction(function) else call


def _install(undo: contextlib.ExitStack) -> None:
    from pmpp.invariance.install import install  # Defining the routes would slow `import pmpp`.

    install(undo)


state.INSTALLERS.insert(0, _install)
