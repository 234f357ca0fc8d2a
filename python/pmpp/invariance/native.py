"""The CUDA library's part in the mode: the reductions, and a path with no Python for hot routes."""

import ctypes
import functools
from collections.abc import Callable

import torch

from pmpp.core import unrouted
from pmpp.invariance import state


@functools.cache
def has_library(device_type: str) -> bool:
    """Loads the bindings and the reductions, which may mean building them."""
    from pmpp.native import build

    if device_type != "cuda":
        return False
    try:
        build.load("reduce")
    except build.Unavailable:
        return False
    return True


@functools.cache
def start_fast_routes(device_type: str) -> None:
    """Puts the kernels of `csrc/bindings/routes.cpp` to use, from now on.

    This waits until a route has run, so that turning the mode on neither builds nor starts CUDA.
    """
    if has_library(device_type):
        # Unlike an op, a call through this type holds the GIL. Other threads then wait in Python,
        # and do not read the dispatcher's table while it is half written.
        set_routes = ctypes.PYFUNCTYPE(None, ctypes.c_bool)(torch.ops.pmpp._routes_switch())
        with state.lock:
            state.LISTENERS.append(functools.partial(_follow_mode, set_routes))
            _follow_mode(set_routes)


def _follow_mode(set_routes: Callable[[bool], None]) -> None:
    """Only the routes in Python know which threads have left the mode."""
    enabled = state.is_enabled_everywhere()
    unrouted.mirrors[:] = [torch.ops.pmpp._set_unrouted.default] if enabled else []
    set_routes(enabled)
