"""All that turning the mode on changes, each with what undoes it."""

import collections
import contextlib
import warnings
from functools import partial

import torch

from pmpp.core import backends
from pmpp.invariance import (  # noqa: F401
    attention,
    compiler,
    convolution,
    dispatch,
    experts,
    folding,
    grouped,
    native,
    norm_layers,
    products,
    reductions,
    uncovered,
)
from pmpp.invariance.routes import ROUTES
from pmpp.torch_private import overrides

#: The type of device whose kernels are replaced. Tests choose the CPU.
DEVICE_TYPE = "cuda"

# Removing a kernel frees it, even if another thread is about to run it. These copies delay that.
_recent_kernels: collections.deque[object] = collections.deque(maxlen=4096)


def install() -> contextlib.ExitStack:
    if backends.default_from_environment() == "torch":
        warnings.warn(
            "pmpp.batch_invariant: PMPP_BACKEND is 'torch', so products run on torch's kernels. "
            "Their bits may depend on the batch.",
            RuntimeWarning,
            stacklevel=5,
        )
    with contextlib.ExitStack() as undo:
        _install_routes(undo)
        # These fused paths of `torch.nn` call cuBLAS and torch's attention past the dispatcher.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.callback(compiler.leave)
        compiler.enter()
        undo.callback(experts.leave)
        experts.enter()
        return undo.pop_all()


def _install_routes(undo: contextlib.ExitStack) -> None:
    overloads = [route.overload for route in ROUTES]
    library = torch.library.Library("aten", "IMPL")
    undo.callback(overrides.forget_dispatch, overloads)
    undo.callback(overrides.remove, library)
    fast = native.FastRoutes(DEVICE_TYPE)
    undo.callback(fast.stop)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for route in ROUTES:
            keys = dispatch.keys(route, DEVICE_TYPE)
            torch_kernels = [torch.library.get_kernel(route.overload, key) for key in keys.values()]
            for (name, key), torch_kernel in zip(keys.items(), torch_kernels, strict=True):
                kernel = partial(dispatch.eager, route, torch_kernel, fast.start)
                library.impl(route.overload, kernel, name, with_keyset=True)
                _recent_kernels.append(torch.library.get_kernel(route.overload, key))
            rule = partial(dispatch.traced, route, DEVICE_TYPE)
            undo.callback(overrides.add_tracing_rule(route.overload, rule))
    overrides.forget_dispatch(overloads)
