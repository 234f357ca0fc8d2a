"""What the chart shows: rows of a peer's time over ours, for each back end."""

from collections.abc import Sequence
from typing import NamedTuple

from pmpp.bench.case import Measurement
from pmpp.bench.machine import OURS
from pmpp.bench.report import Report

PEERS = ("eager", "compiled")
#: With more cases a row stands for a group, or the chart would be taller than a screen.
MAX_CASE_ROWS = 24


class Row(NamedTuple):
    label: str
    results: Sequence[Measurement]

    def ratios(self, backend: str, peer: str) -> list[float]:
        both = [r.seconds for r in self.results if backend in r.seconds and peer in r.seconds]
        return [seconds[peer] / seconds[backend] for seconds in both]

    def failed(self, backend: str) -> bool:
        return any(name in result.errors for result in self.results for name in (backend, "case"))

    def shows(self, backend: str) -> bool:
        return self.failed(backend) or any(self.ratios(backend, peer) for peer in PEERS)


def rows(report: Report) -> list[Row]:
    """Leaves out those with no ratio and no failure."""
    groups = [group for group in report.groups if group.timed] or report.groups
    cases = {name: result for group in groups for name, result in report.results(group).items()}
    if len(groups) == 1 or len(cases) <= MAX_CASE_ROWS:
        found = [Row(name, [result]) for name, result in cases.items()]
    else:
        found = [Row(group.name, list(report.results(group).values())) for group in groups]
    return [row for row in found if any(map(row.shows, OURS))]


def lanes(rows: Sequence[Row]) -> dict[str, str]:
    """The back ends to draw, and their labels. "auto" stands in for the one that it always ran."""
    times = [result.seconds for row in rows for result in row.results]
    seen = {name for row in rows for each in row.results for name in (*each.seconds, *each.errors)}
    ran = [name for name in ("auto", "cuda", "triton") if name in seen]
    labels: dict[str, str] = {name: name for name in ran or ["auto"]}
    for name in ("cuda", "triton") if "auto" in ran else ():
        same = [each.get("auto") == each[name] for each in times if name in each]
        if same and all(same) and all(row.failed("auto") for row in rows if row.failed(name)):
            labels["auto"] = f"auto ({labels.pop(name)})"
            break
    return labels
