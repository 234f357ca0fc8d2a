"""The benchmark, run end to end on tiny CPU tensors with timers that return fixed times."""

import json
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from pmpp import cli
from pmpp.bench import timing
from pmpp.bench.case import Measurement, WrongResult, compare
from pmpp.bench.groups import GROUPS
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed, Time

CASES = {case.name: case for group in GROUPS for case in group.cases}
MICROSECONDS = {"cuda": 4, "triton": 8, "auto": 5, "eager": 20, "compiled": 10, "torchvision": 75}
MICROSECONDS["spared"] = 9


class FixedTimers:
    @staticmethod
    def cold(calls, budget=None, head_start=None, around=None):
        for call in calls.values():
            call()
        return {name: MICROSECONDS[name] * 1e-6 for name in calls}

    host = wall = cpu = cold

    @staticmethod
    def model(functions, *operands, budget=None):
        return FixedTimers.cold({name: partial(f, *operands) for name, f in functions.items()})

    @staticmethod
    def graph(calls, budget=None):
        return FixedTimers.cold({name: turns[-1] for name, turns in calls.items()})

    @staticmethod
    def rotation(operand_bytes):
        return 2


class TinyMachine(Machine):
    device = "cpu"
    timers = FixedTimers

    def size(self, size):
        return size if size <= 4 else 2 if size < 16 else 16 + size % 8

    def compile(self, function, backend="eager"):
        return super().compile(function, backend)

    def extra_bytes(self, call):
        call()
        return 0

    def free_bytes(self):
        return 1 << 30

    def card(self):
        return {"name": "Pretend card", "peak_bytes_per_second": 10**9}


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command; returns its exit code and what it saved."""
    monkeypatch.setattr(cli.bench, "Machine", TinyMachine)
    monkeypatch.setattr(cli.health, "why_no_gpu", lambda: None)
    monkeypatch.delenv("PMPP_BACKEND", raising=False)

    def run(*arguments):
        path = tmp_path / "results.json"
        code = cli.main(["bench", *arguments, "--backend", "auto", "--json", str(path)])
        return code, json.loads(path.read_text())

    return run


def only_group(monkeypatch, *cases):
    group = Group("vadd-test", "Test", cases, [Speed("minimum", 1, "eager")])
    monkeypatch.setattr(cli.bench, "GROUPS", [group])
    for case in cases:
        monkeypatch.setitem(CASES, case.name, case)


@pytest.mark.parametrize(
    "op", ["vadd", "grayscale", "matmul", "experts", "model", "invariance", "cpu"]
)
def test_every_case_runs_and_passes_its_check(bench, op):
    code, saved = bench(op)
    assert {name: case["errors"] for name, case in saved["cases"].items() if case["errors"]} == {}
    assert (code, saved["format"], saved["complete"]) == (0, 1, True)
    assert saved["versions"]["torch"] == torch.__version__
    assert all("auto" in case["seconds"] or case["skipped"] for case in saved["cases"].values())


def test_table_and_verdicts(bench, capsys):
    _, saved = bench("--group", "vadd-dense", "vadd-layouts")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "vadd 1024x1024 model 5.00 (2.00) 20.00 10.00 auto 0.00 TB/s, 31% of peak" in lines
    assert "met: auto against best: minimum >= 0.98 (got 2.000)" in lines
    assert "not measured: cuda against eager: minimum >= 0.98" in lines
    assert len(saved["cases"]) == 13


@pytest.mark.parametrize(
    ("ours", "error"),
    [
        (lambda a, b, backend, out=None: torch.sub(a, b, out=out), "WrongResult"),
        (lambda a, b, backend, out=None: a + b, "WrongResult"),  # Never writes `out`.
        (lambda a, b, backend: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_failing_case_is_not_timed_and_does_not_stop_the_rest(bench, monkeypatch, ours, error):
    good = CASES["vadd 1024x1024"]
    only_group(monkeypatch, replace(good, name="vadd bad", ours=ours), good)
    code, saved = bench("--no-compiled")
    assert code == 1
    assert saved["cases"]["vadd bad"]["errors"]["auto"].startswith(error)
    assert list(saved["cases"]["vadd bad"]["seconds"]) == ["eager"]
    assert list(saved["cases"][good.name]["seconds"]) == ["auto", "eager"]
    assert saved["groups"][0]["targets"][0]["outcome"] == "failed"


def test_auto_shares_the_time_of_the_back_end_that_it_runs(monkeypatch):
    monkeypatch.setattr(TinyMachine, "behind_auto", lambda self, op: "triton")
    case = replace(CASES["vadd 1024x1024"], ours=lambda a, b, backend, **k: torch.add(a, b, **k))
    result = Measurement()
    case.measure(TinyMachine(compiled=False), result)
    assert result.seconds == pytest.approx(
        {"cuda": 4e-6, "triton": 8e-6, "auto": 8e-6, "eager": 2e-5}
    )


def test_interrupted_run_keeps_its_results(bench, monkeypatch):
    def interrupt(machine):
        raise KeyboardInterrupt

    good = CASES["vadd 1024x1024"]
    only_group(monkeypatch, good, replace(good, name="vadd cut off", operands=interrupt))
    code, saved = bench("--no-compiled")
    assert (code, saved["complete"], list(saved["cases"])) == (130, False, [good.name])


def test_shapes(bench):
    shapes = ["--shape", "3", "2", "4"] * 2 + ["--shape", "1", "4", "3"]
    code, saved = bench("matmul", *shapes, "--no-compiled")
    assert (code, [group["name"] for group in saved["groups"]]) == (0, ["matmul-shapes"])
    assert {
        name: (case["flops"], case["bytes_moved"]) for name, case in saved["cases"].items()
    } == {
        "matmul fp16 3x2x4": (48, 52),
        "matmul fp16 1x4x3": (24, 38),
    }


def test_shape_too_large_for_the_card(bench, capsys):
    assert cli.main(["bench", "matmul", "--shape", "32768", "32768", "1"]) == 2
    assert "--shape 32768 32768 1 needs 10.0 GiB" in capsys.readouterr().err


def test_saved_run_prints_and_draws_as_the_run_did(bench, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    charts = [tmp_path / "run.svg", tmp_path / "loaded.svg"]
    bench("--group", "vadd-dense", "vadd-host", "--no-compiled", "--plot", str(charts[0]))
    printed = capsys.readouterr().out
    cli.main(["bench", "--load", str(tmp_path / "results.json"), "--plot", str(charts[1])])
    assert capsys.readouterr().out == printed
    assert charts[0].read_bytes() == charts[1].read_bytes()


def test_gpt2_is_skipped_without_transformers(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    code, saved = bench("--group", "model-gpt2", "--no-compiled")
    (case,) = saved["cases"].values()
    assert (code, case["skipped"]) == (0, "it needs `pip install transformers`")


@pytest.mark.parametrize(
    ("target", "value", "outcome"),
    [
        (Speed("minimum", 1, "eager"), 2, "met"),
        (Speed("geometric mean", 4.1, "eager"), 4, "missed"),
        (Speed("minimum", 1, "best"), 0.5, "missed"),
        (Speed("geometric mean", 0.9, "best"), 1, "met"),
        (Speed("minimum", 1, "torchvision"), None, "not measured"),
        (Time(2, "s"), 2, "met"),
        (Time(300, "µs"), 2e6, "missed"),
        (Time(2, "s", "cuda"), None, "not measured"),
        (Memory("out"), 24, "missed"),
    ],
)
def test_verdict(target, value, outcome):
    results = [
        Measurement(seconds={"auto": 1, "eager": 2, "compiled": 3}, extra_bytes={"auto": 0}),
        Measurement(
            seconds={"auto": 2, "eager": 16, "compiled": 1},
            extra_bytes={"auto": 1024},
            allowed_bytes=1000,
        ),
    ]
    verdict = target.judge(results)
    assert (verdict.value, verdict.outcome) == (pytest.approx(value), outcome)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1.0, torch.nan], [1.0, 2.0]), ([1.0, 2.001], [1.0, 2.0]), ([1.0], [1.0, 1.0]), ([0], [2])],
)
def test_compare_refuses(actual, expected):
    with pytest.raises(WrongResult):
        compare(torch.tensor(actual), torch.tensor(expected))


def test_group_names_are_unique():
    assert len({group.name for group in GROUPS}) == len(GROUPS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "needs an NVIDIA GPU"),
        (["bench", "--group", "nope"], "no group is named 'nope'"),
        (["bench", "vadd", "--group", "matmul-fp32"], "choose from vadd-dense"),
        (["bench", "--json", "no/such/folder.json"], "cannot write no/such/folder.json"),
        (["bench", "--json", "."], "not a regular file"),
        (["bench", "--plot", "no/such/folder.png"], "its folder does not exist"),
        (["bench", "--plot", "chart.gif"], "must end in one of .png, .svg, .pdf"),
        (["bench", "vadd", "--shape", "1", "2", "3"], "--shape is for matmul"),
        (["bench", "--load", "no.json"], "cannot read no.json: No such file"),
        (["bench", "--load", "no.json", "--no-compiled"], "cannot be used with --no-compiled"),
    ],
)
def test_mistake_gets_one_line(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_list_needs_no_gpu(capsys):
    assert cli.main(["bench", "matmul", "--list"]) == 0
    assert "  triton against eager: geometric mean >= 0.88\n" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["cold", "graph", "host", "wall"])
def test_timer_runs_every_contender(timer):
    counts = {name: torch.zeros((), device="cuda") for name in "ab"}
    calls = {name: lambda count=count: count.add_(1) for name, count in counts.items()}
    if timer == "graph":
        calls = {name: [call] for name, call in calls.items()}
    assert list(getattr(timing, timer)(calls, 0)) == ["a", "b"]
    assert counts["a"].item() == counts["b"].item() > timing.MIN_ROUNDS


@pytest.mark.gpu
def test_model_timer_writes_the_input_before_each_call_and_rotates_the_weights():
    x, weight = torch.ones(8, device="cuda"), torch.full((8,), 2.0, device="cuda")
    total, addresses = torch.zeros(8, device="cuda"), set()

    def call(x, weight):
        addresses.add(weight.data_ptr())
        total.add_(x * weight)
        x.zero_()

    assert list(timing.model({"a": call}, x, weight)) == ["a"]
    assert len(addresses) == timing.MODEL_CALLS
    assert total.tolist() == [2 * (1 + (1 + timing.MIN_ROUNDS) * timing.MODEL_CALLS)] * 8
    assert x.tolist() == [1] * 8


def test_copies_of_an_operand_keep_its_strides_and_alignment():
    operand = torch.randn(6, 9)[1:, 2::3].T[:, None].expand(3, 4, 5)
    copy = timing._copy(operand)
    assert torch.equal(copy, operand) and copy.data_ptr() != operand.data_ptr()
    assert (copy.stride(), copy.data_ptr() % 64) == (operand.stride(), operand.data_ptr() % 64)


@pytest.mark.gpu
def test_extra_bytes_sees_a_temporary():
    assert Machine().extra_bytes(lambda: torch.empty(1000, device="cuda").numel()) == 4000
