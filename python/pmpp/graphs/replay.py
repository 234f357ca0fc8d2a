"""Decides whether a call is run, captured or replayed."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

from pmpp.graphs.capture import Capture
from pmpp.graphs.outsiders import tensors_in
from pmpp.graphs.signature import NotCapturable, is_capturable, signature

#: Graphs kept for each function: the GPU memory of their results against capturing again.
CAPACITY = 32

_P = ParamSpec("_P")
_R = TypeVar("_R")

# torch allows one capture at a time in a process.
_LOCK = threading.RLock()


def replay(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wraps `fn` so that repeated calls on the same buffers replay a CUDA graph, with no copies.

    A graph is keyed on the tensors' addresses, shapes, strides and dtypes, and on the values of the
    other arguments. The first call with a key runs `fn`, the second captures it, and later ones
    run none of its Python. Every call applies `fn`'s writes exactly once.

    A tensor that `fn` creates and returns belongs to the graph, and the next call with that key
    overwrites it; clone it to keep it. An argument that `fn` returns stays the caller's.

    `fn` is simply run inside another capture, `torch.compile` or a `torch.func` transform, when it
    uses a tensor that is not on a GPU, and when its result needs a gradient.
    """
    if not callable(fn):
        raise TypeError(f"pmpp.replay: fn must be callable, not {fn!r}")
    # A module that is `fn`, or whose method it is, counts as an argument: its mode is in the key.
    owner = getattr(fn, "__self__", fn)
    module = (owner,) if isinstance(owner, torch.nn.Module) else ()
    captures: dict[Hashable, Capture] = {}
    # Keys that have been run, and whether each may be captured. Kept apart from the graphs, so
    # that calls which never recur push none out.
    seen: dict[Hashable, bool] = {}

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _must_run():
            return fn(*args, **kwargs)
        try:
            key, tensors = signature(module + args, kwargs)
        except NotCapturable:
            key = None
        if key is None:
            return fn(*args, **kwargs)

        if (capture := captures.get(key)) is not None:
            if capture.is_intact():
                return capture.replay(tensors)
            captures.pop(key, None)

        if not seen.get(key):
            # Doubles as the warm-up that libraries such as cuBLAS need before a capture.
            result = fn(*args, **kwargs)
            if key not in seen:
                _remember(seen, key, _can_capture(tensors, result))
            return result

        with _LOCK:
            capture = Capture(lambda: fn(*args, **kwargs), tensors)
            result = capture.result(tensors)
            if capture.is_faithful and _can_capture(tensors, result):
                seen.pop(key, None)
                _remember(captures, key, capture)
            else:
                _remember(seen, key, False)
        return result

    return wrapper


def _must_run() -> bool:
    """Whether there is no GPU work to capture, or something else has to see each op."""
    return (
        torch.compiler.is_compiling()
        or not torch.cuda.is_initialized()
        or torch.cuda.is_current_stream_capturing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def _can_capture(tensors: list[torch.Tensor], result: Any) -> bool:
    """A replay records nothing for autograd, and a graph holds the work of one GPU."""
    results = tensors_in(result)
    if torch.is_grad_enabled() and (
        any(t.requires_grad for t in results) or any(t.grad_fn is not None for t in tensors)
    ):
        return False
    used = (*tensors, *results)
    return all(map(is_capturable, used)) and len({tensor.device for tensor in used}) <= 1


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    with _LOCK:
        cache[key] = value
        if len(cache) > CAPACITY:
            cache.pop(next(iter(cache)), None)
