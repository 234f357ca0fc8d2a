"""Which back end serves a call."""

import functools
import importlib
import logging
import os
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from pmpp.core.card import Card, card_of
from pmpp.core.errors import Unsupported
from pmpp.core.op import Op

NAMES = ("auto", "cuda", "triton", "torch")

_T = TypeVar("_T")


def check(op: Op, backend: str, device: torch.device) -> None:
    """Refuses an unknown back end, or one that never runs on `device`. Loads nothing."""
    if backend not in NAMES:
        raise ValueError(f"pmpp.{op.name}: backend is {backend!r}; it must be one of {NAMES}")
    if backend in ("cuda", "triton") and backend not in _offered(op):
        raise ValueError(
            f"pmpp.{op.name}: backend is {backend!r}, but this op has no such back end"
        )
    if device.type != "meta" and not _runs_on(backend, device):
        hint = " (or CPU tensors and TRITON_INTERPRET=1)" if backend == "triton" else ""
        raise ValueError(
            f"pmpp.{op.name}: backend={backend!r} needs CUDA tensors{hint}, "
            f"but these are on {device}"
        )


def choose(op: Op, backend: str, device: torch.device) -> str:
    """The back end, loaded and ready, for a checked call: "cuda", "triton" or "torch"."""
    default = _process_default() if backend == "auto" else None
    if default in ("torch", *_offered(op)) and _runs_on(default, device):
        backend = default
    if backend != "torch" and device.type == "cuda" and (reason := why_no_kernels(device)):
        if backend == "auto":
            warn_once(f"using torch's own ops, which are not batch-invariant, since {reason}")
            return "torch"
        raise RuntimeError(f"pmpp.{op.name}: the {backend} back end cannot run: {reason}")
    if backend == "auto":
        return _first_available(op, card_of(device)) if device.type == "cuda" else "torch"
    if reason := _why_unavailable(backend, op.kernels):
        raise RuntimeError(f"pmpp.{op.name}: the {backend} back end cannot run: {reason}")
    return backend


def why_no_kernels(device: torch.device) -> str | None:
    """Why neither GPU back end can serve this GPU, whatever is installed."""
    if torch.version.hip:
        return "pmpp's kernels are for NVIDIA cards, and this torch is for ROCm"
    if (arch := card_of(device).arch) < 80:
        return f"pmpp's kernels need sm_80 (Ampere) or newer, and {device} is sm_{arch}"
    return None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"pmpp: {message}", RuntimeWarning, stacklevel=2)


def first_that_serves(
    op: Op, requested: str, chosen: str, device: torch.device, prepare: Callable[[str], _T]
) -> _T:
    """`prepare(chosen)`. If that is `Unsupported`, "auto" tries the op's other GPU back end."""
    others = _offered(op) if requested == "auto" and device.type == "cuda" else ()
    reasons = []
    for name in dict.fromkeys((chosen, *others)):
        reason = None if name == chosen else _why_unavailable(name, op.kernels)
        if reason is None:
            try:
                return prepare(name)
            except Unsupported as error:
                reason = str(error)
        reasons.append(f"the {name} back end cannot run this call: {reason}")
    raise NotImplementedError(f"pmpp.{op.name}: {'; '.join(reasons)}")


def load_bindings(backend: str, device: torch.device) -> bool:
    """Whether `csrc/bindings` is there to launch the Triton kernels of a call for `backend`.

    "auto" builds it if need be. A call that names Triton uses it only if it is already built.
    """
    return device.type == "cuda" and _load_bindings(backend == "auto" == _process_default())


@functools.cache
def _load_bindings(may_build: bool) -> bool:
    from pmpp.native import build

    try:
        build.load(build.BINDINGS, may_build=may_build)
    except build.Unavailable as error:
        message = "pmpp: Python launches the Triton kernels, which is slower, since %s"
        logging.getLogger("pmpp").info(message, error)
        return False
    return True


def ranking(op: Op, card: Card) -> tuple[str, ...]:
    """The GPU back ends in the order in which "auto" tries them."""
    return _offered(op)[::-1] if op.prefers_triton(card) else _offered(op)


def _offered(op: Op) -> tuple[str, ...]:
    return ("cuda",) * (op.cuda is not None) + ("triton",) * (op.triton is not None)


def default_from_environment() -> str:
    backend = os.environ.get("PMPP_BACKEND") or "auto"
    if backend not in NAMES:
        raise ValueError(f"pmpp: PMPP_BACKEND is {backend!r}; it must be one of {NAMES}")
    return backend


_process_default = functools.cache(default_from_environment)


def _runs_on(backend: str, device: torch.device) -> bool:
    if device.type == "cuda" or backend in ("auto", "torch"):
        return True
    interpreting = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    return backend == "triton" and device.type == "cpu" and interpreting


def _first_available(op: Op, card: Card) -> str:
    reasons: dict[str, str] = {}
    for name in ranking(op, card):
        if (reason := _why_unavailable(name, op.kernels)) is None:
            for preferred, why in reasons.items():
                warn_once(f"using the {name} back end, since the {preferred} one cannot run: {why}")
            return name
        reasons[name] = reason
    if op.formula_is_exact:
        return "torch"
    told = "".join(f"{name}: {reason}. " for name, reason in reasons.items())
    raise RuntimeError(f'pmpp: no GPU back end can run. {told}backend="torch" needs none.')


@functools.cache
def _why_unavailable(backend: str, kernels: str | None) -> str | None:
    """Loads `backend`, and for CUDA builds an op's `kernels` if need be. A failure is kept."""
    if backend == "triton":
        try:
            importlib.import_module("triton")
        except ImportError as error:
            return f"Triton cannot be imported ({error})"
    elif backend == "cuda":
        from pmpp.native import build

        try:
            build.load(kernels)
        except build.Unavailable as error:
            return str(error)
    return None
