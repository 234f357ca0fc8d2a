"""Which back end serves a call."""

import functools
import importlib
import os
import warnings

import torch

from pmpp.ops.spec import Op
from pmpp.problems.card import Card, card_of

NAMES = ("auto", "cuda", "triton", "torch")


def check(op: Op, backend: str, device: torch.device) -> None:
    """Refuses an unknown back end, or one that never runs on `device`. Loads nothing."""
    if backend not in NAMES:
        raise ValueError(f"pmpp.{op.name}: backend is {backend!r}; it must be one of {NAMES}")
    if device.type != "meta" and not _runs_on(backend, device):
        hint = " (or CPU tensors and TRITON_INTERPRET=1)" if backend == "triton" else ""
        raise ValueError(
            f"pmpp.{op.name}: backend={backend!r} needs CUDA tensors{hint}, "
            f"but these are on {device}"
        )


def choose(op: Op, backend: str, device: torch.device) -> str:
    """The back end, loaded and ready, for a checked call: "cuda", "triton" or "torch"."""
    if backend == "auto" and _runs_on(_process_default(), device):
        backend = _process_default()
    if backend == "auto":
        if device.type != "cuda":
            return "torch"
        return _first_available(*ranking(op, card_of(device)))
    if reason := _why_unavailable(backend):
        raise RuntimeError(f"pmpp.{op.name}: the {backend} back end cannot run: {reason}")
    return backend


def ranking(op: Op, card: Card) -> tuple[str, str]:
    """The GPU back ends in the order in which "auto" tries them."""
    return ("triton", "cuda") if op.prefers_triton(card) else ("cuda", "triton")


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


@functools.cache
def _first_available(preferred: str, other: str) -> str:
    reason = _why_unavailable(preferred)
    if reason is None:
        return preferred
    if other_reason := _why_unavailable(other):
        raise RuntimeError(
            f"pmpp: no GPU back end can run. {preferred}: {reason}. {other}: {other_reason}. "
            'backend="torch" needs neither.'
        )
    warnings.warn(
        f"pmpp: using the {other} back end, since the {preferred} one cannot run: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )
    return other


@functools.cache
def _why_unavailable(backend: str) -> str | None:
    """Loads `backend`. A failure is kept, so that no later call waits for the same failed build."""
    if backend == "triton":
        try:
            importlib.import_module("triton")
        except ImportError as error:
            return f"Triton cannot be imported ({error})"
    elif backend == "cuda":
        from pmpp.native import build

        try:
            build.load()
        except build.Unavailable as error:
            return str(error)
    return None
