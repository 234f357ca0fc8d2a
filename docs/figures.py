"""Rewrites the figures of README.md and performance.md, and the chart, from run.json.

    pmpp bench --json docs/run.json && python docs/figures.py

A page asks for a block with `<!-- NAME [ARGUMENT...] -->`, and ends it with `<!-- end -->`.
"""

import re
import statistics
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pmpp.bench import saved
from pmpp.bench.case import Measurement, ratios
from pmpp.bench.groups import GROUPS
from pmpp.bench.machine import OURS
from pmpp.bench.report import Report

DOCS = Path(__file__).parent
RUN, CHART = DOCS / "run.json", DOCS / "speed.svg"
PAGES = (DOCS.parent / "README.md", DOCS / "performance.md")

#: The README's rows: a group, what it times, its peer, and what the README calls that peer.
HEADLINES = [
    ("vadd-dense", "`vadd`, dense fp16", "eager", "`torch.add`"),
    ("grayscale-uint8", "`grayscale`, large uint8 images", "compiled", "compiled torch"),
    ("matmul-layers", "`matmul`, layers of real models, 1 to 4000 rows", "eager", "cuBLAS"),
    ("compiled-epilogues", "`matmul`, then an activation, compiled", "compiled", "compiled torch"),
    ("invariance-decode", "The switch on: compiled decode", "spared", "spared torch"),
    ("invariance-training", "The switch on: a training step", "eager", "the switch off"),
    ("invariance-on-policy", "The switch on: a step of GRPO", "eager", "the switch off"),
]
#: Ratios move by about 0.01 between runs, so a loss starts a little further from 1.
_LOSS = 0.97
_BLOCK = re.compile(r"(<!-- (?!end)(\w+)([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)


class Loss(NamedTuple):
    ratio: float
    case: str
    peer: str
    result: Measurement


def _table(rows: Sequence[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _peer_name(peer: str) -> str:
    return f"{peer} torch" if peer in ("eager", "compiled", "spared") else peer


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.1f} {unit}"


def _outcome(results: Collection[Measurement]) -> str:
    """The ratios to each peer, of the default back end or else of the one that was timed."""
    timed = dict.fromkeys(name for each in results for name in each.seconds)
    backend = next((name for name in ("auto", *OURS) if name in timed), None)
    if backend is None:
        return "failed" if any(each.errors for each in results) else "not measured"
    figures = [
        f"{statistics.geometric_mean(found):.2f} ({min(found):.2f}) against {_peer_name(peer)}"
        for peer in timed
        if peer not in OURS and (found := ratios(results, peer, backend))
    ]
    longest = max(each.seconds.get(backend, 0) for each in results)
    return "; ".join(figures) or f"no peer; up to {_duration(longest)}"


def _losses(report: Report) -> list[Loss]:
    """The worst case of each group in which "auto" loses to its fastest peer, worst first."""
    found = {}
    for group in report.groups:
        losses = [
            Loss(seconds / result.seconds["auto"], name, peer, result)
            for name, result in report.results(group).items()
            for peer, seconds in result.seconds.items()
            if peer not in OURS and "auto" in result.seconds
        ]
        if losses and (worst := min(losses, key=lambda loss: loss.ratio)).ratio < _LOSS:
            found[worst.case] = worst
    return sorted(found.values(), key=lambda loss: loss.ratio)


def machine(report: Report) -> str:
    names = {"torch": "torch", "cuda": "CUDA", "triton": "Triton"}
    versions = ", ".join(f"{name} {report.versions[key]}" for key, name in names.items())
    lines = [f"The figures are from an {report.card['name']}, with {versions}."]
    if not report.complete:
        lines.append("Some cases are not measured.")
    if failed := report.failed_cases():
        lines.append(f"These cases failed: {'; '.join(failed)}.")
    return " ".join(lines)


def headlines(report: Report) -> str:
    """A group that the run did not measure has no row."""
    rows: list[Sequence[object]] = [["Work", "Cases", "Timed against", "Mean", "Worst"]]
    results = {group.name: report.results(group).values() for group in report.groups}
    for group, work, peer, peer_name in HEADLINES:
        if found := ratios(results.get(group, ()), peer):
            figures = f"{statistics.geometric_mean(found):.2f}", f"{min(found):.2f}"
            rows.append([work, len(found), peer_name, *figures])
    return _table(rows)


def losses(report: Report, most: str | None = None) -> str:
    rows: list[Sequence[object]] = [["Case", "Timed against", "Timer", "pmpp", "Peer", "Ratio"]]
    for ratio, case, peer, result in _losses(report)[: int(most) if most else None]:
        times = (_duration(result.seconds[name]) for name in ("auto", peer))
        rows.append([case, _peer_name(peer), result.timer, *times, f"{ratio:.2f}"])
    return _table(rows)


def groups(report: Report) -> str:
    """A row for each group of the run, and then the names of today's groups that it lacks."""
    rows: list[Sequence[object]] = [["Group", "Work", "Cases", "Timer", "Mean ratio (worst)"]]
    for group in report.groups:
        results = report.results(group).values()
        timed = [each for each in results if not each.seconds.keys().isdisjoint(OURS)]
        count = f"{len(timed)} of {len(group.cases)}".removesuffix(f" of {len(timed)}")
        timers = ", ".join(dict.fromkeys(str(each.timer) for each in timed))
        rows.append([f"`{group.name}`", group.title, count, timers, _outcome(results)])
    held = {group.name for group in report.groups}
    if absent := [f"`{group.name}`" for group in GROUPS if group.name not in held]:
        rows.append([", ".join(absent), "Groups that this run lacks", "", "", "not measured"])
    return _table(rows)


BLOCKS: dict[str, Callable[..., str]] = {
    block.__name__: block for block in (machine, headlines, losses, groups)
}


def filled(page: str, report: Report) -> str:
    def fill(match: re.Match[str]) -> str:
        start, name, arguments, end = match.groups()
        return f"{start}{BLOCKS[name](report, *arguments.split())}\n\n{end}"

    return _BLOCK.sub(fill, page)


def main() -> None:
    from pmpp.bench import chart

    report = saved.decode(RUN.read_bytes())
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), report), "utf-8")
    CHART.write_bytes(chart.render(report, "svg"))


if __name__ == "__main__":
    main()
