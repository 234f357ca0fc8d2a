"""Saved runs and their charts. The sample has invented times, and groups that do not exist."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pmpp import cli
from pmpp.bench import saved
from pmpp.bench.case import Measurement, ratios
from pmpp.bench.report import Report, Section, distinct_backends

SAMPLE = Path(__file__).parents[1] / "data" / "bench-format-1.json"


@pytest.fixture
def chart():
    pytest.importorskip("matplotlib")
    from pmpp.bench import chart

    return chart


def load(path, *arguments):
    return cli.main(["bench", "--load", *map(str, (path, *arguments))])


def many_cases():
    """Two groups of 15 cases, in which Triton takes 1, 2 and 4 times as long as eager torch."""
    cases = {
        str(index): Measurement(seconds={"triton": 2.0 ** (index % 3), "eager": 1.0})
        for index in range(30)
    }
    groups = [Section(f"op-{n}", "", list(cases)[15 * n : 15 * n + 15], []) for n in range(2)]
    return Report({"name": "A $card$"}, {}, groups, cases)


def test_format_1_opens_whole():
    written = saved.encode(saved.decode(SAMPLE.read_bytes()))
    assert json.loads(written) == json.loads(SAMPLE.read_bytes())


def test_saved_run_is_printed(capsys):
    assert load(SAMPLE) == 1  # It holds a failed case.
    assert {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()} >= {
        "vadd win graph 4.00 (2.00) 8.00 (1.00) 4.00 (2.00) 16.00 8.00 auto 0.50 TB/s, 50% of peak",
        "missed: triton: bytes allocated beyond out = 0 (got 512)",
        "sort wrong host FAILED 8.00",
        "The run was cut short.",
    }


@pytest.mark.parametrize("choice", [["vadd"], ["--group", "vadd-retired"]])
def test_part_of_a_saved_run(capsys, choice):
    assert load(SAMPLE, *choice) == 0
    printed = capsys.readouterr().out
    assert "vadd loss" in printed and "sort" not in printed


@pytest.mark.parametrize("more", [[], ["--group", "matmul-decode"]])
def test_op_that_the_run_lacks(capsys, more):
    assert load(SAMPLE, "matmul", *more) == 2
    assert capsys.readouterr().err.endswith("has no matmul groups\n")


def test_fields_added_later_are_passed_over():
    document = json.loads(SAMPLE.read_bytes())
    document["more"] = document["cases"]["vadd win"]["more"] = 1
    assert saved.decode(json.dumps(document).encode()) == saved.decode(SAMPLE.read_bytes())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format": 1', b'"format": 2', "has format 2, and this pmpp reads 1"),
        (b'"format": 1', b'"form": 1', "not a file that `pmpp bench --json` wrote"),
        (b"\n}", b"", "cut short"),
        (b"Pretend", b"\xff", "not JSON"),
        (b'"groups"', b'"grapes"', "run.groups is missing"),
        (b'"Pretend card"', b"[]", "run.card.name is malformed"),
        (b"1.6e-05", b'"fast"', "run.cases['vadd win'].seconds['eager'] is malformed"),
        (b"1.6e-05", b"NaN", "is malformed"),
        (b"1.6e-05", b"0", "'vadd win' has an impossible time"),
    ],
)
def test_damaged_file_gets_one_line(tmp_path, capsys, old, new, message):
    (tmp_path / "run.json").write_bytes(SAMPLE.read_bytes().replace(old, new))
    assert load(tmp_path / "run.json") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "run.json" in line and message in line


def test_few_cases_get_a_row_each(chart):
    report = saved.decode(SAMPLE.read_bytes())
    rows = {label: ratios(row, "eager", "triton") for label, row in chart.rows(report).items()}
    assert rows == {"vadd win": [2], "vadd loss": [0.25], "sort wrong": []}
    assert distinct_backends(report.cases.values()) == ["auto", "triton"]
    assert "failed" in [text.get_text() for text in chart.draw(report).axes[0].texts]


def test_chart_marks_losses_on_a_log_axis(chart):
    (panel,) = chart.draw(many_cases()).axes
    texts = [(text.get_text(), text.get_color() == chart._LOSS) for text in panel.texts]
    assert [each.get_text() for each in panel.get_yticklabels()] == ["op-0 (15)", "op-1 (15)"]
    assert texts[-3:] == [("0.25", True), ("0.50", True), ("1.00", False)]
    assert panel.get_xscale() == "log" and panel.get_xlim()[0] < 0.25
    dots = [list(line.get_xdata()) for line in panel.lines if line.get_marker() == "o"]
    assert [*filter(None, dots)] == [[1, 0.5, 0.25] * 5] * 2


@pytest.mark.parametrize(
    ("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_same_run_gives_the_same_file(chart, tmp_path, name, start):
    contents = []
    for _ in range(2):
        load(SAMPLE, "--plot", tmp_path / name)
        contents.append((tmp_path / name).read_bytes())
    assert contents[0].startswith(start) and contents[0] == contents[1]


def test_chart_names_card_versions_and_failures(chart):
    svg = ElementTree.fromstring(chart.render(saved.decode(SAMPLE.read_bytes()), "svg"))
    text = " ".join(svg.itertext())
    for words in "Pretend card", "torch 2.11.0+cu130", "Failed cases: 1", "cut short", "compiled":
        assert words in text


def test_plot_without_matplotlib_is_refused_first(monkeypatch, tmp_path, capsys):
    monkeypatch.delitem(sys.modules, "pmpp.bench.chart", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert load(SAMPLE, "--plot", tmp_path / "a.png") == 2
    printed = capsys.readouterr()
    assert not printed.out and "pip install matplotlib" in printed.err


def test_plot_never_replaces_the_run(tmp_path):
    path = shutil.copy(SAMPLE, tmp_path / "run.svg")
    assert load(path, "--plot", path) == 2
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_nothing_to_draw(chart, tmp_path, capsys):
    other_peers = SAMPLE.read_text().replace('"eager"', '"a"').replace('"compiled"', '"b"')
    (tmp_path / "run.json").write_text(other_peers)
    assert load(tmp_path / "run.json", "vadd", "--plot", tmp_path / "a.png") == 1
    assert "nothing to draw" in capsys.readouterr().err and not (tmp_path / "a.png").exists()
