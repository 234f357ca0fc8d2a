"""The figures in the docs are those of the committed run."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from pmpp.bench import saved
from pmpp.bench.case import Measurement
from pmpp.bench.groups import GROUPS
from pmpp.bench.report import Report, Section

figures = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "docs" / "figures.py")))
STALE = "run `python docs/figures.py`"


@pytest.fixture(scope="module")
def run():
    return saved.decode(figures.RUN.read_bytes())


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_pages_agree_with_the_run(run, page):
    text = page.read_text("utf-8")
    assert "<!-- machine -->" in text
    assert figures.filled(text, run) == text, STALE


def test_chart_agrees_with_the_run(run):
    """By its labels and numbers, since the drawing changes with matplotlib's version."""
    chart = pytest.importorskip("pmpp.bench.chart", exc_type=ImportError)
    words = re.compile(rb">([^<]+)</text>").findall
    assert words(figures.CHART.read_bytes()) == words(chart.render(run, "svg")) != [], STALE


def test_every_headline_is_a_group():
    assert {group for group, *_ in figures.HEADLINES} <= {group.name for group in GROUPS}


def test_blocks_show_wins_losses_and_what_was_not_measured():
    cases = {
        "win": Measurement("cold", {"auto": 1e-6, "cuda": 1e-6, "eager": 8e-6}),
        "loss": Measurement("model", {"auto": 4e-3, "eager": 2e-3, "compiled": 1e-3}),
        "build": Measurement("build", {"cuda": 7.0}),
        "skipped": Measurement(skipped="it needs a package"),
        "broken": Measurement(errors={"case": "ValueError"}),
    }
    held = {"vadd-dense": ["win", "loss", "cut off"], "matmul-layers": ["skipped"]}
    held |= {"a": ["build"], "b": ["broken"]}
    groups = [Section(name, "Work", each, []) for name, each in held.items()]
    page = "".join(
        f"<!-- {n} -->\nstale\n<!-- end -->\n" for n in ("headlines", "losses 1", "groups")
    )
    text = figures.filled(page, Report({}, {}, groups, cases))
    assert "stale" not in text and "cuBLAS" not in text and "`invariance-decode`, " in text
    assert {
        "| `vadd`, dense fp16 | 2 | `torch.add` | 2.00 | 0.50 |",
        "| loss | compiled torch | model | 4.0 ms | 1.0 ms | 0.25 |",
        "| `vadd-dense` | Work | 2 of 3 | cold, model | "
        "2.00 (0.50) against eager torch; 0.25 (0.25) against compiled torch |",
        "| `matmul-layers` | Work | 0 of 1 |  | not measured |",
        "| `a` | Work | 1 | build | no peer; up to 7.0 s |",
        "| `b` | Work | 0 of 1 |  | failed |",
    } <= set(text.splitlines())
