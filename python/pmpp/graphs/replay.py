"""Decides whether a call is run, rehearsed, captured or replayed."""

import functools
import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch

from pmpp.graphs.capture import Capture, Rehearsal, rehearse
from pmpp.graphs.signature import NotCapturable, Signature, is_capturable
from pmpp.torch_private.graphs import is_intercepted

#: The graphs kept for each function. More hold more GPU memory, and fewer are captured more often.
CAPACITY = 32
#: A capture costs about twenty calls, so a function starts with credit for only this many.
CREDIT = 34
#: It earns another by this many replays, or by `PATIENCE` plain calls with one key.
REPLAYS_PER_CREDIT = 256
PATIENCE = 128

_P = ParamSpec("_P")
_R = TypeVar("_R")

# torch allows one capture at a time in a process.
_LOCK = threading.RLock()


def replay(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wraps `fn` so that repeated calls on the same buffers replay a CUDA graph, with no copies.

    A graph is keyed on the tensors' addresses, shapes, strides and dtypes, on the values of the
    other arguments, and on torch's settings. As a rule the first call with a key runs `fn`, the
    second captures it, and later ones run none of its Python. Every call applies `fn`'s writes
    exactly once.

    A tensor that `fn` creates and returns belongs to the graph, and the next call with that key
    overwrites it; clone it to keep it. An argument that `fn` returns stays the caller's.

    `fn` is simply run inside another capture, `torch.compile` or a `torch.func` transform, when an
    argument is not on a GPU, and when its result needs a gradient. If it does what no graph can
    repeat, such as `.item()` or `backward()`, it is simply run from then on, with one warning.
    """
    if not callable(fn):
        raise TypeError(f"pmpp.replay: fn must be callable, not {fn!r}")
    # An object that is `fn`, or whose method it is, counts as an argument.
    owner = getattr(fn, "__self__", fn)
    is_object = type(owner).__hash__ is object.__hash__ and not inspect.isroutine(owner)
    owners = (owner,) if is_object and not inspect.ismodule(owner) else ()
    graphs = _Graphs(fn)

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _must_run() or graphs.has_given_up:
            return fn(*args, **kwargs)
        try:
            call = Signature(owners + args, kwargs)
        except NotCapturable:
            call = None
        if call is None:
            return fn(*args, **kwargs)
        if (capture := graphs.captures.get(call.key)) is not None:
            if capture.is_intact():
                graphs.replays += 1
                return capture.replay(call.tensors)
            graphs.forget(call)
        run = functools.partial(fn, *args, **kwargs)
        return graphs.run(run, call, lambda: Signature(owners + args, kwargs))

    return wrapper


class _Graphs:
    """One function's graphs, and what is known about its calls that have none."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.captures: dict[Hashable, Capture] = {}
        self.replays = 0
        self.has_given_up = False
        self._fn = fn
        self._credit = CREDIT
        self._rehearsals: dict[Hashable, Rehearsal] = {}
        # Kept apart from the graphs, so that calls which never recur push none out.
        self._runs: dict[Hashable, int] = {}
        self._doubts: dict[Hashable, str] = {}

    def forget(self, call: Signature) -> None:
        self.captures.pop(call.key, None)
        self._rehearsals.pop(call.form, None)

    def run(self, run: Callable[[], Any], call: Signature, again: Callable[[], Signature]) -> Any:
        """Serves a call that has no graph. `again` describes its arguments as they are then."""
        runs = self._runs.get(call.key, 0)
        _remember(self._runs, call.key, runs + 1, 4 * CAPACITY)
        rehearsal = self._rehearsals.get(call.form)
        if rehearsal is None:
            if all(map(is_capturable, call.tensors)) and self._afford(runs):
                return self._rehearse(run, call)
            return run()
        if rehearsal.device is None or runs == 0 or not (rehearsal.is_new or self._afford(runs)):
            return run()
        self._rehearsals[call.form] = rehearsal._replace(is_new=False)
        self._runs.pop(call.key, None)
        with _LOCK:
            try:
                capture = Capture(run, self._fn, call, rehearsal)
            except Exception as error:  # No work has run, so the call starts again.
                failure = _reason(error)
            else:
                return self._keep(capture, call, again)
        torch.clear_autocast_cache()  # It may hold casts that never ran.
        self.forget(call)
        value = run()  # If the function itself is at fault, this raises and capturing goes on.
        self._give_up(failure)
        return value

    def _afford(self, runs: int) -> bool:
        earned, self.replays = divmod(self.replays, REPLAYS_PER_CREDIT)
        credit = min(self._credit + earned, CREDIT)
        self._credit = max(credit - 1, 0)
        return credit > 0 or runs >= PATIENCE

    def _rehearse(self, run: Callable[[], Any], call: Signature) -> Any:
        value, rehearsal = rehearse(run, call.tensors)
        if rehearsal.obstacle is not None:
            self._give_up(rehearsal.obstacle)
        elif rehearsal.doubt is not None:
            self._doubt(call, rehearsal.doubt)
        else:
            _remember(self._rehearsals, call.form, rehearsal, 4 * CAPACITY)
        return value

    def _keep(self, capture: Capture, call: Signature, again: Callable[[], Signature]) -> Any:
        if capture.doubt is not None:
            self._doubt(call, capture.doubt)
        elif again().key != call.key:
            self._doubt(call, "changes the shape, the address or the order of its arguments")
        else:
            self._doubts.pop(call.form, None)
            for key in [key for key, old in self.captures.items() if old.is_dead()]:
                self.captures.pop(key, None)
            _remember(self.captures, call.key, capture, CAPACITY)
        return capture.result(call.tensors)

    def _doubt(self, call: Signature, reason: str) -> None:
        """Gives up only when `reason` repeats, since a first call may just be filling a cache."""
        self.forget(call)
        if self._doubts.get(call.form) == reason:
            self._give_up(reason)
        _remember(self._doubts, call.form, reason, 4 * CAPACITY)

    def _give_up(self, reason: str) -> None:
        was_known, self.has_given_up = self.has_given_up, True
        with _LOCK:
            self.captures.clear()
        if not was_known:
            name = getattr(self._fn, "__qualname__", type(self._fn).__name__)
            message = f"pmpp.replay: {name} runs without a CUDA graph from now on: it {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=_depth_of_caller())


def _must_run() -> bool:
    """Whether there is no GPU work to capture, or something else has to see each op."""
    return (
        torch.compiler.is_compiling()
        or not torch.cuda.is_initialized()
        or is_intercepted()
        or torch.cuda.is_current_stream_capturing()
    )


def _reason(error: Exception) -> str:
    if isinstance(error, NotCapturable):
        return str(error)
    first_line = str(error).partition("\n")[0]
    return f"could not be captured ({type(error).__name__}: {first_line})"


def _depth_of_caller() -> int:
    frames = traceback.walk_stack(inspect.currentframe())
    return next(n for n, (frame, _) in enumerate(frames) if frame.f_code.co_filename != __file__)


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any, capacity: int) -> None:
    with _LOCK:
        cache[key] = value
        if len(cache) > capacity:
            cache.pop(next(iter(cache)), None)
