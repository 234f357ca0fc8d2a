"""Draws a report as rows of a peer's time over ours, with one panel for each peer."""

import io
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmpp.bench.case import Measurement, ratios
from pmpp.bench.machine import OURS
from pmpp.bench.report import Report, distinct_backends

Rows = Mapping[str, Sequence[Measurement]]

PEERS = ("eager", "compiled", "spared")
#: With more cases a row stands for a group, or the chart would be taller than a screen.
MAX_CASE_ROWS = 24

_LOSS = "#cf222e"
#: Blue, green and amber stay apart for colour-blind readers, and leave red to mean a loss.
_COLOURS = {"auto": "#0072b2", "cuda": "#009e73", "triton": "#d98e00"}
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.parse_math": False,
    "svg.fonttype": "none",  # Text as text is a fraction of the size of outlines.
    "svg.hashsalt": "pmpp",  # Otherwise ids are random.
}
#: With no date, the same run gives the same file.
_METADATA: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def rows(report: Report) -> Rows:
    """The results of each row, by its label. A row with no ratio and no failure is left out."""
    groups = report.groups
    found = {name: [result] for each in groups for name, result in report.results(each).items()}
    if len(groups) > 1 and len(found) > MAX_CASE_ROWS:
        found = {f"{g.name} ({len(g.cases)})": [*report.results(g).values()] for g in groups}
    return {
        label: results
        for label, results in found.items()
        if any(_failed(results, n) or ratios(results, p, n) for n in OURS for p in PEERS)
    }


def render(report: Report, format: str) -> bytes:
    """The chart as "png", "svg" or "pdf". The report must have rows."""
    content = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        draw(report).savefig(content, format=format, dpi=160, metadata=_METADATA[format])
    return content.getvalue()


def draw(report: Report) -> Figure:
    table = rows(report)
    results = [result for row in table.values() for result in row]
    backends = distinct_backends(results) or ["auto"]
    peers = [p for p in PEERS if any(ratios(results, p, n) for n in backends)] or ["eager"]
    figure = Figure((10, 1.6 + len(table) * (0.08 + 0.12 * len(backends))), layout="constrained")
    panels = figure.subplots(1, len(peers), sharey=True, squeeze=False)[0]
    for panel, peer in zip(panels, peers, strict=True):
        _draw_panel(panel, table, peer, backends)
    panels[0].set_yticks(range(len(table)), list(table))
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    keys = [panels[0].plot([], [], "o", color=_COLOURS[name])[0] for name in backends]
    figure.legend(keys, backends, loc="outside lower center", ncols=len(keys), frameon=False)
    alerts = [] if report.complete else ["The run was cut short."]
    if failed := report.failed_cases():
        alerts.append(f"Failed cases: {len(failed)}.")
    key = "Torch's time over pmpp's: a dot for each case, then the lowest, mean and highest ratio."
    figure.suptitle("\n".join([report.machine(), " ".join([key, *alerts])]))
    return figure


def _draw_panel(panel: Axes, table: Rows, peer: str, backends: Sequence[str]) -> None:
    """The axis is logarithmic, so that twice as slow is as far from 1 as twice as fast."""
    for row, results in enumerate(table.values()):
        panel.axhline(row + 0.5, color="#d0d7de", lw=0.5)
        for lane, backend in enumerate(backends):
            y, values = (
                row - 0.4 + 0.8 * (lane + 0.5) / len(backends),
                ratios(results, peer, backend),
            )
            panel.plot(values, [y] * len(values), "o", ms=4, mew=0, color=_COLOURS[backend])
            if len(values) > 1:
                values = [min(values), statistics.geometric_mean(values), max(values)]
            texts = ["failed"] if _failed(results, backend) else [f"{x:.2f}" for x in values]
            for column, text in enumerate(texts, 1):
                colour = _LOSS if text == "failed" or float(text) < 1 else "black"
                place: Any = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
                style: Any = {"ha": "right", "va": "center", "size": 7, "color": colour}
                panel.annotate(text, (1, y), (28 * column, 0), **place, **style)
    panel.set(title=f"Against {peer} torch", xscale="log")
    low, high = panel.get_xlim()
    low, high = min(low, 0.75), max(high, 1.6)
    ticks = [2.0**power for power in range(-7, 8)]
    ticks += [0.8, 1.25, 1.5] if high / low < 6 else []
    panel.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    panel.minorticks_off()
    panel.axvspan(low, 1, color=_LOSS, alpha=0.08, lw=0)
    panel.set_xlim(low, high)


def _failed(results: Sequence[Measurement], backend: str) -> bool:
    return any(name in result.errors for result in results for name in (backend, "case"))
