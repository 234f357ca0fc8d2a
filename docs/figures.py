"""Rewrites the figures of README.md and performance.md, and the chart, from run.json.

    pmpp bench --json docs/run.json && python docs/figures.py

A page asks for a block with `<!-- NAME [ARGUMENT...] -->`, and ends it with `<!-- end -->`.
"""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pmpp.bench import saved
from pmpp.bench.case import Measurement, ratios
from pmpp.bench.machine import OURS
from pmpp.bench.report import Report, cell, distinct_backends

DOCS = Path(__file__).parent
RUN, CHART = DOCS / "run.json", DOCS / "speed.svg"
PAGES = (DOCS.parent / "README.md", DOCS / "performance.md")

#: The README's rows: a group, what it times, its peer, and what the README calls that peer.
HEADLINES = [
    ("matmul-layers", "`matmul`, layers of real models, 1 to 4000 rows", "eager", "cuBLAS"),
    ("matmul-drawn", "`matmul`, random layers", "eager", "cuBLAS"),
    ("matmul-odd", "`matmul`, dots, thin and tiny products", "eager", "`torch.matmul`"),
    ("matmul-unaligned", "`matmul`, unaligned N or K", "compiled", "compiled torch"),
    ("compiled-epilogues", "`matmul`, then an activation, compiled", "compiled", "compiled torch"),
    ("experts-gated", "`gated_matmul`", "compiled", "compiled torch"),
    ("experts-grouped", "`grouped_matmul`", "eager", "torch's `grouped_mm`"),
    ("vadd-dense", "`vadd`, dense fp16", "eager", "`torch.add`"),
    ("vadd-sweep", "`vadd`, random layouts", "eager", "`torch.add`"),
    ("grayscale-uint8", "`grayscale`, large uint8 images", "torchvision", "torchvision"),
    ("grayscale-uint8", "`grayscale`, the same images", "compiled", "compiled torch"),
    ("model-llama", "Llama-3.2-1B, a training step after `convert`", "eager", "eager torch"),
    ("invariance-generate", "The switch on: eager `generate`", "eager", "the switch off"),
    ("invariance-decode", "The switch on: compiled decode", "spared", "spared torch"),
    (
        "invariance-compiled-prefill",
        "The switch on: compiled prefill",
        "compiled",
        "the switch off",
    ),
    ("invariance-prefill", "The switch on: eager prefill", "eager", "the switch off"),
]
#: A larger group shows in the targets and the chart, and has no table of its own cases.
_MOST_CASES = 20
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


def _results(report: Report, prefix: str) -> dict[str, Measurement]:
    """The cases of the groups whose names start with `prefix`."""
    groups = (each for each in report.groups if each.name.startswith(prefix))
    return {name: result for each in groups for name, result in report.results(each).items()}


def _timers(results: Iterable[Measurement]) -> str:
    return ", ".join(dict.fromkeys(each.timer for each in results if each.timer))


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
        lines.append("The run was cut short, so some groups are not measured.")
    if failed := report.failed_cases():
        lines.append(f"These cases failed: {'; '.join(failed)}.")
    return "\n".join(lines)


def headlines(report: Report) -> str:
    rows: list[Sequence[object]] = [["Work", "Cases", "Timed against", "Timer", "Mean", "Worst"]]
    for group, work, peer, peer_name in HEADLINES:
        results = _results(report, group).values()
        if found := ratios(results, peer):
            figures = f"{statistics.geometric_mean(found):.2f}", f"{min(found):.2f}"
            rows.append([work, len(found), peer_name, _timers(results), *figures])
    return _table(rows)


def losses(report: Report, most: str | None = None) -> str:
    rows: list[Sequence[object]] = [["Case", "Timed against", "Timer", "pmpp, µs", "Peer, µs", ""]]
    for ratio, case, peer, result in _losses(report)[: int(most) if most else None]:
        times = (f"{result.seconds[name] * 1e6:.1f}" for name in ("auto", peer))
        against = f"{peer} torch" if peer in ("eager", "compiled", "spared") else peer
        rows.append([case, against, result.timer, *times, f"{ratio:.2f}"])
    return _table([[*rows[0][:-1], "Ratio"], *rows[1:]])


def targets(report: Report) -> str:
    rows = [["Group", "Work", "Target", "Measured"]]
    for group in report.groups:
        for index, verdict in enumerate(group.targets):
            value = f"{verdict.value:.3f}" if isinstance(verdict.value, float) else verdict.value
            missed = f"**{value}, missed**" if verdict.outcome == "missed" else str(value)
            label = ["", ""] if index else [f"`{group.name}`", group.title]
            outcome = verdict.outcome if value is None else missed
            rows.append([*label, verdict.target.replace(">=", "≥").replace("<=", "≤"), outcome])
    return _table(rows)


def layers(report: Report) -> str:
    by_rows: dict[str, list[Measurement]] = {}
    for name, result in _results(report, "matmul-layers").items():
        by_rows.setdefault(name.split()[-1].partition("x")[0], []).append(result)
    rows = [["Rows", *by_rows]]
    for backend in "auto", "triton":
        for name, summary in ("mean", statistics.geometric_mean), ("worst", min):
            columns = (ratios(results, "eager", backend) for results in by_rows.values())
            rows.append(
                [f"{backend}, {name}", *(f"{summary(c):.2f}" if c else "" for c in columns)]
            )
    return _table(rows)


def cases(report: Report, *prefixes: str) -> str:
    """Of the small groups whose names start with one of `prefixes`."""
    results = {
        name: result
        for group in report.groups
        if group.name.startswith(prefixes) and len(group.cases) <= _MOST_CASES
        for name, result in report.results(group).items()
        if result.timer
    }
    seen = dict.fromkeys(name for each in results.values() for name in each.seconds)
    names = distinct_backends(results.values()) + [name for name in seen if name not in OURS]
    rows = [[case, each.timer, *(cell(each, n) for n in names)] for case, each in results.items()]
    return _table([["Case", "Timer", *names], *rows])


BLOCKS: dict[str, Callable[..., str]] = {
    block.__name__: block for block in (machine, headlines, losses, targets, layers, cases)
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
