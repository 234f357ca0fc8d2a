"""Groups of cases, and the targets they are held to."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pmpp.bench.case import Case, Measurement
from pmpp.bench.machine import OURS

BOTH = ("cuda", "triton")


@dataclass(frozen=True)
class Verdict:
    target: str
    value: float | None
    #: "met", "missed", "failed" if a case did, or "not measured".
    outcome: str


@dataclass(frozen=True)
class Speed:
    """A floor on the peer's time over ours. The peer "best" is each case's fastest."""

    statistic: Literal["minimum", "geometric mean"]
    floor: float
    peer: str
    backend: str = "auto"

    def __str__(self) -> str:
        return f"{self.backend} against {self.peer}: {self.statistic} >= {self.floor:g}"

    def judge(self, results: Sequence[Measurement]) -> Verdict:
        peers = ("eager", "compiled") if self.peer == "best" else (self.peer,)
        if not all(name in each.seconds for each in results for name in (self.backend, *peers)):
            return _without_value(str(self), results, (self.backend, *peers))
        ratios = [self._ratio(each) for each in results]
        value = min(ratios) if self.statistic == "minimum" else statistics.geometric_mean(ratios)
        return Verdict(str(self), value, "met" if value >= self.floor else "missed")

    def _ratio(self, result: Measurement) -> float:
        best = result.best_peer() if self.peer == "best" else None
        return (best or result.seconds[self.peer]) / result.seconds[self.backend]


@dataclass(frozen=True)
class Time:
    """A ceiling on every case's time."""

    ceiling: float
    unit: Literal["s", "µs"]
    backend: str = "auto"

    def __str__(self) -> str:
        return f"{self.backend}, in {self.unit}: maximum <= {self.ceiling:g}"

    def judge(self, results: Sequence[Measurement]) -> Verdict:
        if not all(self.backend in each.seconds for each in results):
            return _without_value(str(self), results, (self.backend,))
        value = max(each.seconds[self.backend] for each in results) * {"s": 1, "µs": 1e6}[self.unit]
        return Verdict(str(self), value, "met" if value <= self.ceiling else "missed")


@dataclass(frozen=True)
class Memory:
    """No back end may allocate more than a case allows."""

    allowance: str

    def __str__(self) -> str:
        return f"bytes allocated beyond {self.allowance} = 0"

    def judge(self, results: Sequence[Measurement]) -> Verdict:
        excesses = [
            extra - (each.allowed_bytes or 0)
            for each in results
            for name, extra in each.extra_bytes.items()
            if name in OURS
        ]
        all_ran = all(each.seconds and each.errors.keys().isdisjoint(OURS) for each in results)
        if not (excesses and all_ran):
            return _without_value(str(self), results, OURS)
        return Verdict(str(self), max(0, *excesses), "missed" if max(excesses) > 0 else "met")


@dataclass(frozen=True)
class Group:
    #: Starts with the op that it belongs to, or with another word that `pmpp bench OP` takes.
    name: str
    title: str
    cases: Sequence[Case]
    targets: Sequence[Speed | Time | Memory]

    @property
    def op(self) -> str:
        return self.name.partition("-")[0]


def mean_and_floor(mean: float, floor: float, peer: str = "eager") -> list[Speed]:
    return [Speed("geometric mean", mean, peer), Speed("minimum", floor, peer)]


def _without_value(text: str, results: Sequence[Measurement], needed: Sequence[str]) -> Verdict:
    failed = any(name in each.errors for each in results for name in ("case", *needed))
    return Verdict(text, None, "failed" if failed else "not measured")
