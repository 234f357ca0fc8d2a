"""A case is one piece of work that several contenders do; a measurement is what came of it."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from pmpp.bench.machine import OURS, Machine

#: Shares of the largest expected value. They allow a few roundings in 16 bits, but not TF32.
_TOLERANCE = {
    torch.float16: 3e-3,
    torch.bfloat16: 2.4e-2,
    torch.float32: 2e-5,
    torch.float64: 1e-14,
}


@dataclass
class Measurement:
    """Dictionaries are keyed by contender. This is also the layout of a case in the JSON file."""

    timer: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    #: The cold timer's reading, for a call so short that the model timer then timed it.
    cold_seconds: dict[str, float] = field(default_factory=dict)
    bytes_moved: int | None = None
    flops: int | None = None
    extra_bytes: dict[str, int] = field(default_factory=dict)
    allowed_bytes: int | None = None
    errors: dict[str, str] = field(default_factory=dict)
    skipped: str | None = None

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records a failure under `name` and carries on."""
        try:
            yield
        except Exception as error:
            self.errors[name] = f"{type(error).__name__}: {error}"

    def correct(
        self, calls: Mapping[str, Callable[..., Any]], check: Callable[[Any], None]
    ) -> dict[str, Callable[..., Any]]:
        """The contenders whose result passes `check`. Only those get timed."""
        for name, call in calls.items():
            with self.attempt(name):
                check(call())
        return {name: call for name, call in calls.items() if name not in self.errors}

    def best_peer(self) -> float | None:
        return min((time for name, time in self.seconds.items() if name not in OURS), default=None)


def ratios(results: Iterable[Measurement], peer: str, backend: str = "auto") -> list[float]:
    """The peer's time over the back end's, for each result that has both."""
    both = [each.seconds for each in results if {peer, backend} <= each.seconds.keys()]
    return [seconds[peer] / seconds[backend] for seconds in both]


class Case:
    """The base of all cases. Subclasses are frozen dataclasses."""

    #: Unique. A case that several groups hold is measured once.
    name: str
    #: The back ends that it can time.
    backends: tuple[str, ...] = ("auto",)
    #: The optional packages that it needs.
    packages: tuple[str, ...] = ()
    #: Whether it runs `torch.compile`.
    compiled: bool = False

    def why_skipped(self, machine: Machine) -> str | None:
        if not set(self.backends) & set(machine.backends):
            return f"it runs only on the {' or '.join(self.backends)} back end"
        missing = [name for name in self.packages if not importlib.util.find_spec(name)]
        return f"it needs `pip install {' '.join(missing)}`" if missing else None

    def measure(self, machine: Machine, result: Measurement) -> None:
        raise NotImplementedError


class WrongResult(Exception):
    pass


def compare(
    actual: torch.Tensor, expected: torch.Tensor, *, exact: bool = False, scale: float = 0
) -> None:
    """Raises unless `actual` is `expected`, up to rounding at its largest value or at `scale`."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise WrongResult(
            f"got {actual.dtype} {tuple(actual.shape)}, "
            f"expected {expected.dtype} {tuple(expected.shape)}"
        )
    if exact:
        allowed = 0.0
    elif expected.is_floating_point():
        allowed = _TOLERANCE[expected.dtype] * max(expected.abs().max().item(), scale)
    else:
        allowed = 1.0  # Libraries round or truncate.
    error = (torch.maximum(actual, expected) - torch.minimum(actual, expected)).max().item()
    if not error <= allowed:
        raise WrongResult(f"differs from eager torch by {error:.3g}, over {allowed:.3g}")


def compare_norm(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float, dim: int | None = None
) -> None:
    """For a whole model's result: the relative error's norm, or with `dim` the median row's."""
    actual, expected = actual.float(), expected.float()
    error = ((actual - expected).norm(dim=dim) / expected.norm(dim=dim)).median().item()
    if not error <= tolerance:
        raise WrongResult(f"differs from plain torch by {error:.0%}, over {tolerance:.0%}")
