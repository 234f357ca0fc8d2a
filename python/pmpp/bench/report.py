"""The results of a run, and their tables. The fields here are the layout of the JSON file."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pmpp.bench.case import Measurement
from pmpp.bench.machine import OURS
from pmpp.bench.targets import Verdict

#: A longer table shows only its worst rows.
_MOST_ROWS, _WORST_ROWS = 200, 12


@dataclass(frozen=True)
class Section:
    """What a report keeps of a group."""

    name: str
    title: str
    cases: list[str]
    targets: list[Verdict]


@dataclass
class Report:
    card: dict[str, Any]
    versions: dict[str, str | None]
    groups: list[Section]
    cases: dict[str, Measurement]

    @property
    def complete(self) -> bool:
        return all(name in self.cases for group in self.groups for name in group.cases)

    def results(self, group: Section) -> dict[str, Measurement]:
        return {name: self.cases[name] for name in group.cases if name in self.cases}

    def failed_cases(self) -> list[str]:
        return [name for name, result in self.cases.items() if result.errors]

    def machine(self) -> str:
        installed = (f"{name} {number}" for name, number in self.versions.items() if number)
        return f"{self.card['name']}; {', '.join(installed)}"

    def heading(self) -> str:
        key = (
            "Times are in microseconds unless marked. In brackets: the best peer's time over ours."
        )
        return f"{self.machine()}\n{key}"

    def section(self, group: Section) -> str:
        lines = ["", f"{group.name}: {group.title}"]
        if self.results(group):
            lines += self._table(group)
            if (count := len(self.results(group))) > _MOST_ROWS:
                lines.append(f"  These are the worst of {count} cases; --json saves them all.")
        for verdict in group.targets:
            number = f"{verdict.value:.3f}" if isinstance(verdict.value, float) else verdict.value
            got = "" if number is None else f" (got {number})"
            lines.append(f"  {verdict.outcome}: {verdict.target}{got}")
        return "\n".join(lines)

    def summary(self) -> str:
        outcomes = [verdict.outcome for group in self.groups for verdict in group.targets]
        counts = ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))
        lines = ["", f"Targets: {counts or 'none'}", *(f"FAILED {n}" for n in self.failed_cases())]
        return "\n".join(lines if self.complete else [*lines, "The run was cut short."])

    def _table(self, group: Section) -> list[str]:
        results = self.results(group)
        if len(results) > _MOST_ROWS:
            results = dict(
                sorted(results.items(), key=lambda item: _standing(item[1]))[:_WORST_ROWS]
            )
        seen = dict.fromkeys(n for each in results.values() for n in (*each.seconds, *each.errors))
        names = [n for n in OURS if n in seen] + [n for n in seen if n not in (*OURS, "case")]
        rows = [["case", "timer", *names, "rate"]]
        for case, result in results.items():
            timer = "FAILED" if "case" in result.errors else result.timer or "skipped"
            rows.append([case, timer, *(cell(result, n) for n in names), self._rate(result)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            "  " + "  ".join([case.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for case, *cells in rows
        ]

    def _rate(self, result: Measurement) -> str:
        """Of "auto" if it ran, else of the first back end that did."""
        name = next((name for name in ("auto", *OURS) if name in result.seconds), None)
        if name and result.flops:
            return f"{name} {result.flops / result.seconds[name] / 1e12:.1f} TFLOP/s"
        if name and result.bytes_moved:
            rate = result.bytes_moved / result.seconds[name]
            peak = self.card.get("peak_bytes_per_second")
            share = f", {rate / peak:.0%} of peak" if peak else ""
            return f"{name} {rate / 1e12:.2f} TB/s{share}"
        return ""


def distinct_backends(results: Collection[Measurement]) -> list[str]:
    """The back ends that ran. CUDA is left out if "auto" has all the same times."""
    seen = {name for each in results for name in (*each.seconds, *each.errors)}
    timed = [each.seconds for each in results if "cuda" in each.seconds]
    has_failed = any("cuda" in each.errors for each in results)
    if not has_failed and all(each["cuda"] == each.get("auto") for each in timed):
        seen.discard("cuda")
    return [name for name in ("auto", "cuda", "triton") if name in seen]


def _standing(result: Measurement) -> float:
    """The best peer's time over our slowest. A failure ranks below all."""
    ours = [time for name, time in result.seconds.items() if name in OURS]
    return -1 if result.errors else (result.best_peer() or 0) / max(ours, default=1)


def cell(result: Measurement, name: str) -> str:
    if name not in result.seconds:
        return "FAILED" if name in result.errors else "-"
    seconds, best = result.seconds[name], result.best_peer()
    ratio = f" ({best / seconds:.2f})" if best and name in OURS else ""
    if seconds >= 1:
        return f"{seconds:.1f} s{ratio}"
    return f"{seconds * 1e6:.{2 if seconds < 1e-4 else 1}f}{ratio}"
