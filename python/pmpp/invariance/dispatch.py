"""Puts a route before its op, in eager calls and in traces, and falls back to torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pmpp.core.unrouted import is_unrouted, unrouted
from pmpp.invariance.routes import Level, Route, Uncovered
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.invariance.warning import warn_of_op
from pmpp.torch_private import overrides
from pmpp.torch_private.dispatch import Overload, no_autocast
from pmpp.torch_private.tracers import never_compile


@functools.cache
def keys(route: Route, device_type: str) -> dict[str, torch.DispatchKey]:
    """The dispatch keys at which `route` replaces torch's kernel, by name, autograd's first."""
    key = device_type.upper()
    by_level = {Level.KERNEL: (key,), Level.COMPOSITE: (f"Autograd{key}", key)}
    names = [each for each in by_level.get(route.level, ()) if overrides.runs(route.overload, each)]
    return {name: getattr(torch.DispatchKey, name) for name in names}


def eager(
    route: Route,
    torch_kernel: Callable[[], Any],
    after: Callable[[], None],
    keyset: torch.DispatchKeySet,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The kernel of a dispatch key. It calls `after` once a route has run on real tensors."""

    def on_torch() -> Any:
        return torch_kernel().call_boxed(keyset, *args, **kwargs)

    return _serve(route, args, kwargs, on_torch, after if route.level is Level.KERNEL else None)


def traced(
    route: Route,
    device_type: str,
    mode: Any,
    overload: Overload,
    types: Sequence[type],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The rule of the tracing mode, which Inductor's decompositions and rewrites come after."""

    def record() -> Any:
        return mode.__torch_dispatch__(overload, types, tuple(args), dict(kwargs))

    # A subclass has its turn first, and calls again with the tensors that it holds.
    is_served = isinstance(args[0], torch.Tensor) and args[0].device.type == device_type
    if not is_served or any(map(overrides.handles_own_ops, args)):
        return record()

    def within_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return route.function(*args, **kwargs)

    return _serve(Route(overload, within_mode, route.level), args, kwargs, record)


def _serve(
    route: Route,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    on_torch: Callable[[], Any],
    after: Callable[[], None] | None = None,
) -> Any:
    if is_unrouted() or not is_batch_invariant_enabled():
        return on_torch()
    try:
        with no_autocast():  # It has had its turn, if it applies to this op.
            result = route.function(*args, **kwargs)
    except Uncovered as uncovered:
        reason = str(uncovered)
    else:
        if result is NotImplemented:
            return on_torch()
        if after is not None:
            after()
        return result
    with unrouted():
        result = on_torch()
    warn_of_op(route.overload.overloadpacket.__name__, f"runs on torch's kernel, since {reason}")
    return result


never_compile(eager)
