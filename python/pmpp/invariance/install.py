"""All that turning the mode on changes, each with what undoes it."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pmpp.core import backends
from pmpp.invariance import (  # noqa: F401
    attention,
    attention_forms,
    checkpoint,
    compiler,
    convolution,
    dispatch,
    folding,
    grouped,
    images,
    native,
    norm_layers,
    products,
    reductions,
    scatters,
    state,
    topk,
    uncovered,
)
from pmpp.invariance.routes import ROUTES, Route
from pmpp.registration.after_import import after_import
from pmpp.torch_private import attention_forms as torch_forms
from pmpp.torch_private import overrides

#: The type of device whose kernels are replaced. Tests choose the CPU.
DEVICE_TYPE = "cuda"

# Removing a kernel frees it, even if another thread has just looked it up and waits for the GIL.
# These copies keep the kernels of the last hundred or so installations.
_recent_kernels: collections.deque[object] = collections.deque(maxlen=1 << 14)
#: The kernel that each route has replaced, by the name of the dispatch key.
_torch_kernels: dict[tuple[Route, str], Any] = {}


def install(undo: contextlib.ExitStack) -> None:
    if backends.default_from_environment() == "torch":
        _warn("PMPP_BACKEND is 'torch', so products run on torch's kernels")
    elif DEVICE_TYPE == "cuda":
        _warn_once_without_gpu()
    _install_routes(ROUTES, undo)
    # These fused paths of `torch.nn` call cuBLAS and torch's attention past the dispatcher.
    mha = torch.backends.mha
    undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    # A convolution's gradients are cuDNN's, and some of its algorithms add with atomics.
    undo.callback(overrides.set_cudnn_deterministic, torch.backends.cudnn.deterministic)
    overrides.set_cudnn_deterministic(True)
    checkpoint.install(undo)
    compiler.guard_graphs()


@functools.cache
def _warn_once_without_gpu() -> None:
    """Starts no CUDA context. Without one, a card that is too old is named at its first op."""
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not cards or torch.cuda.is_initialized() or torch.version.hip:
        reasons = [*map(backends.why_no_kernels, cards)] or ["there is no CUDA GPU"]
        if all(reasons):
            _warn(f"the mode changes nothing, since {reasons[0]}")


def _warn(text: str) -> None:
    message = f"pmpp.batch_invariant: {text}. Results may depend on the batch."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _install_routes(routes: list[Route], undo: contextlib.ExitStack) -> None:
    overloads = [route.overload for route in routes]
    undo.callback(overrides.forget_dispatch, overloads)
    # A composite op's autograd kernel is added first and removed last. With a device kernel alone,
    # another thread's call would record a backward that exists only for nested tensors.
    libraries = {}
    for name in f"Autograd{DEVICE_TYPE.upper()}", DEVICE_TYPE.upper():
        libraries[name] = torch.library.Library(overloads[0].namespace, "IMPL")
        undo.callback(overrides.remove, libraries[name])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for route in routes:
            keys = dispatch.keys(route, DEVICE_TYPE)
            for name, key in keys.items():
                _torch_kernels[route, name] = torch.library.get_kernel(route.overload, key)
            for name, key in keys.items():
                libraries[name].impl(route.overload, _kernel(route, name), name, with_keyset=True)
                _recent_kernels.append(torch.library.get_kernel(route.overload, key))
            rule = functools.partial(dispatch.traced, route, DEVICE_TYPE)
            undo.callback(overrides.add_tracing_rule(route.overload, rule))
    overrides.forget_dispatch(overloads)


@functools.cache
def _kernel(route: Route, key: str) -> Callable[..., Any]:
    """Never freed, since a thread may still run it long after the mode has ended."""
    start = functools.partial(native.start_fast_routes, DEVICE_TYPE)
    return functools.partial(dispatch.eager, route, lambda: _torch_kernels[route, key], start)


def _install_after(module: str, install: Callable[[contextlib.ExitStack], None]) -> None:
    """Waits for the program to import `module`, since these import Dynamo, which takes seconds."""
    after_import(module, lambda: state.add_installer(install))


_install_after(torch_forms.VARLEN, lambda undo: _install_routes(attention_forms.routes(), undo))
_install_after(
    torch_forms.JAGGED,
    lambda undo: undo.enter_context(torch_forms.jagged(attention_forms.jagged, DEVICE_TYPE)),
)
_install_after(
    torch_forms.BIAS,
    lambda undo: undo.enter_context(torch_forms.biased(attention_forms.lower_right, DEVICE_TYPE)),
)
