"""The results of a run, as text and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pmpp.bench.case import Measurement
from pmpp.bench.machine import OURS, versions
from pmpp.bench.targets import Group, Verdict

#: Raised whenever a field of the JSON file is removed or changes its meaning.
FORMAT_VERSION = 1


@dataclass
class Report:
    groups: Sequence[Group]
    card: dict[str, Any]
    versions: dict[str, str | None] = field(default_factory=versions)
    results: dict[str, Measurement] = field(default_factory=dict)

    def verdicts(self, group: Group) -> list[Verdict]:
        results = [self.results.get(case.name, Measurement()) for case in group.cases]
        return [target.judge(results) for target in group.targets]

    def failed_cases(self) -> list[str]:
        return [name for name, result in self.results.items() if result.errors]

    def save(self, path: Path) -> None:
        """Replaces `path` in one step, so that a run cut off at any moment leaves a whole file."""
        groups = [
            {
                "name": group.name,
                "title": group.title,
                "cases": [case.name for case in group.cases],
                "targets": [verdict._asdict() for verdict in self.verdicts(group)],
            }
            for group in self.groups
        ]
        document = {
            "format": FORMAT_VERSION,
            "complete": all(name in self.results for group in groups for name in group["cases"]),
            "card": self.card,
            "versions": self.versions,
            "groups": groups,
            "cases": {name: asdict(result) for name, result in self.results.items()},
        }
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(document, indent=1) + "\n")
        partial.replace(path)

    def heading(self) -> str:
        installed = ", ".join(
            f"{name} {number}" for name, number in self.versions.items() if number
        )
        return (
            f"{self.card['name']}; {installed}\n"
            "Times are in microseconds. In brackets: the best peer's time over ours."
        )

    def section(self, group: Group) -> str:
        lines = ["", f"{group.name}: {group.title}"]
        if group.timed:
            lines += self._table(group)
        for target, value, outcome in self.verdicts(group):
            number = f"{value:.3f}" if isinstance(value, float) else value
            lines.append(f"  {outcome}: {target}" + ("" if value is None else f" (got {number})"))
        return "\n".join(lines)

    def summary(self) -> str:
        outcomes = [verdict.outcome for group in self.groups for verdict in self.verdicts(group)]
        counts = ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))
        return "\n".join(["", f"Targets: {counts}", *(f"FAILED {n}" for n in self.failed_cases())])

    def _table(self, group: Group) -> list[str]:
        results = {case.name: self.results[case.name] for case in group.cases}
        seen = dict.fromkeys(n for each in results.values() for n in (*each.seconds, *each.errors))
        names = [n for n in OURS if n in seen] + [n for n in seen if n not in (*OURS, "case")]
        rows = [["case", "timer", *names, "rate"]]
        for case, result in results.items():
            timer = "FAILED" if "case" in result.errors else result.timer or "skipped"
            rows.append([case, timer, *(_cell(result, n) for n in names), self._rate(result)])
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
            rate, peak = (
                result.bytes_moved / result.seconds[name],
                self.card["peak_bytes_per_second"],
            )
            return f"{name} {rate / 1e12:.2f} TB/s" + (
                f", {rate / peak:.0%} of peak" if peak else ""
            )
        return ""


def _cell(result: Measurement, name: str) -> str:
    if name not in result.seconds:
        return "FAILED" if name in result.errors else "-"
    seconds, best = result.seconds[name], result.best_peer()
    ratio = f" ({best / seconds:.2f})" if best and name in OURS else ""
    return f"{seconds * 1e6:.{2 if seconds < 1e-4 else 1}f}{ratio}"
