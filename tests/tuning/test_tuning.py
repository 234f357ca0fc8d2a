"""The search, and when it runs. A made-up timer stands in for the GPU's, but in the last tests."""

import argparse
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits
from triton.runtime.errors import OutOfResources

from pmpp.bench import timing
from pmpp.cli import tune
from pmpp.cli.errors import CommandError
from pmpp.core import backends
from pmpp.core.card import card_of
from pmpp.core.triton import meta
from pmpp.ops.matmul import op as matmul
from pmpp.ops.vadd import op as vadd
from pmpp.registration.eager import Kernels
from pmpp.triton_ops.vadd import space as vadd_space
from pmpp.triton_ops.vadd.configs import Config
from pmpp.tuning import policy, samples, search, space, timers
from pmpp.tuning.scratch import Scratch
from pmpp.tuning.table import Table

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
KEY = "dense 32-bit <=1MiB"
FLOATS = torch.float32, torch.float16
DEFAULT = Config(4096, 4, prefetch=True)
WIDE = replace(DEFAULT, block_bytes=8192)


@pytest.fixture(autouse=True)
def table(monkeypatch, tmp_path):
    """A new process, as far as tuning knows, with an empty cache folder."""
    monkeypatch.setenv("PMPP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("PMPP_AUTOTUNE", raising=False)
    monkeypatch.setattr(policy, "_known", {})
    backends.warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "pmpp:")
        yield Table.of(DEVICE)


class Timer:
    """Says that `WIDE` is the fastest, unless `seconds` is changed."""

    def __init__(self):
        self.calls = []
        self.seconds = lambda config: 0.5 if config == WIDE else 1.0

    def __call__(self, kernels, scratch, budget):
        self.calls.append(list(kernels))
        for kernel in kernels.values():
            scratch.run(kernel)
        return {config: self.seconds(config) for config in kernels}


@pytest.fixture
def timer(monkeypatch):
    timer = Timer()
    monkeypatch.setattr(vadd_space, "shapes", lambda problem, card: [WIDE])
    monkeypatch.setattr(policy, "_can_time", lambda: True)
    monkeypatch.setattr(timers, "in_bursts", timer)
    monkeypatch.setattr(timers, "in_graphs", timer)
    return timer


@pytest.fixture
def tuning_on(monkeypatch):
    monkeypatch.setenv("PMPP_AUTOTUNE", "1")


@pytest.fixture
def launched(monkeypatch):
    """The config of each launch on the user's tensors; None for the default."""
    configs = []

    def prepare(op, problem, card, config=None):
        kernel = space.prepare(op, problem, card, config)
        return lambda *tensors, **options: (configs.append(config), kernel(*tensors, **options))

    monkeypatch.setattr(policy, "prepare", prepare)
    return configs


def add(size=1000, kernels=None):
    """An in-place call, which a second run would spoil."""
    a, b = torch.ones(size, device=DEVICE), torch.ones(size, device=DEVICE)
    (kernels or Kernels(vadd.OP, policy.kernel_for)).out(a, b, out=a, backend="triton")
    assert a.tolist() == [2] * size and b.tolist() == [1] * size


def run_search(timer):
    a = torch.ones(1000, device=DEVICE)
    problem, scratch = vadd.OP.describe(a, a, a, alpha=1), Scratch(a, [a, a], {"alpha": 1}, DEVICE)
    return search.Search(vadd.OP, problem, card_of(DEVICE), scratch).run(timer)


def test_by_default_nothing_is_timed_or_written(timer, launched, tmp_path):
    add()
    assert (timer.calls, launched, list(tmp_path.iterdir())) == ([], [None], [])


def test_tuning_runs_an_in_place_call_once(timer, tuning_on, launched, table):
    add()
    assert launched == [WIDE]
    assert table.read(vadd.OP) == {KEY: WIDE}


def test_tuning_adds_an_in_place_residual_once(timer, tuning_on, launched, monkeypatch):
    found = space.space_of(matmul.OP)
    monkeypatch.setattr(found, "shapes", lambda *given: [replace(found.default(*given), stages=2)])
    monkeypatch.setattr(found, "details", lambda problem, card, config: [])
    timer.seconds = lambda config: config.stages
    a, b, c = (torch.ones(16, 16, dtype=torch.half, device=DEVICE) for _ in range(3))
    Kernels(matmul.OP, policy.kernel_for).out(a, b, None, c, out=c, backend="triton")
    assert [config.stages for config in launched] == [2]
    assert [x.unique().tolist() for x in (a, b, c)] == [[1], [1], [17]]


def test_tuning_draws_none_of_the_users_random_numbers(timer, tuning_on):
    expected = torch.rand(4, device=DEVICE)
    torch.manual_seed(0)
    with torch.inference_mode():
        add()
    assert timer.calls
    assert_same_bits(torch.rand(4, device=DEVICE), expected)


def test_a_bucket_is_tuned_once_even_if_the_default_wins(timer, tuning_on, table):
    timer.seconds = lambda config: 1.0
    add(1000)
    timer.calls.clear()
    add(2000)
    policy._known.clear()
    add(3000)
    assert (timer.calls, table.read(vadd.OP)) == ([], {KEY: None})


@pytest.mark.parametrize(("setting", "config"), [("", WIDE), ("1", WIDE), ("0", None)])
def test_a_saved_config_is_used_unless_tables_are_off(
    timer, launched, table, monkeypatch, setting, config
):
    table.add(vadd.OP, KEY, WIDE)
    monkeypatch.setenv("PMPP_AUTOTUNE", setting)
    add()
    assert (timer.calls, launched) == ([], [config])


def test_what_another_process_has_tuned_meanwhile_is_used(timer, launched, table, monkeypatch):
    add()
    table.add(vadd.OP, KEY, WIDE)
    monkeypatch.setenv("PMPP_AUTOTUNE", "1")
    add()
    assert (timer.calls, launched) == ([], [None, WIDE])


def test_a_bad_setting_is_refused_before_anything_is_written(monkeypatch):
    monkeypatch.setenv("PMPP_AUTOTUNE", "yes")
    a = torch.ones(8, device=DEVICE)
    with pytest.raises(ValueError, match="PMPP_AUTOTUNE is 'yes'; it must be 0, 1 or unset"):
        Kernels(vadd.OP, policy.kernel_for).out(a, a, out=a, backend="triton")
    assert a.tolist() == [1] * 8
    assert "PMPP_AUTOTUNE is 'yes'" in policy.summary()


def test_a_call_first_seen_in_a_capture_is_tuned_later(timer, tuning_on, launched, monkeypatch):
    kernels = Kernels(vadd.OP, policy.kernel_for)
    with monkeypatch.context() as capture:
        capture.setattr(policy, "_is_capturing", lambda device: True)
        add(kernels=kernels)
    assert timer.calls == []
    add(kernels=kernels)
    assert launched == [None, WIDE]


def test_threads_share_one_search(timer, tuning_on, capsys):
    a = torch.ones(1000, device=DEVICE)
    problem = vadd.OP.describe(a, a, a, alpha=1)

    def plan(_):  # Only the search launches, since the interpreter is for one thread at a time.
        if DEVICE.type == "cuda":
            return add()
        return policy.kernel_for(vadd.OP, problem, a, [a, a], {"alpha": 1})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(plan, range(4)))
    assert capsys.readouterr().err == f"pmpp: tuning vadd for {KEY}, once\n"


def test_out_of_memory_leaves_the_default_and_saves_nothing(timer, tuning_on, launched, table):
    def exhaust(config):
        raise torch.OutOfMemoryError

    timer.seconds = exhaust
    with pytest.warns(RuntimeWarning, match="too little GPU memory to tune vadd"):
        add()
    add(2000)
    assert (len(timer.calls), launched, table.read(vadd.OP)) == (1, [None, None], {})


def test_without_a_cache_folder_tuning_lasts_for_the_process(timer, tuning_on, launched, table):
    table.folder.touch()  # Unlike permissions, this stops root too.
    with pytest.warns(RuntimeWarning, match="not saved.*set PMPP_CACHE_DIR"):
        add()
    add(2000)
    assert launched == [WIDE, WIDE]


def test_a_damaged_table_is_reported_once_and_ignored(launched, table):
    table.add(vadd.OP, KEY, WIDE)
    table.path.write_text(table.path.read_text().replace("8192", "8191"))
    with pytest.warns(RuntimeWarning, match=f"ignoring .*{re.escape(str(table.path))}.*8191"):
        add()
    add(2000)
    assert launched == [None, None]


def test_a_saved_config_that_would_change_the_bits_is_not_used(launched, table):
    a, card = torch.ones(64, 192, device=DEVICE), card_of(DEVICE)
    options = {"activation": None, "out_dtype": None, "batch_invariant": True}
    problem = matmul.OP.describe(a.new_empty(64, 64), a, a.T, None, None, **options)
    found = space.space_of(matmul.OP)
    table.add(
        matmul.OP, found.bucket(problem, card), replace(found.default(problem, card), block_k=16)
    )
    assert Kernels(matmul.OP, policy.kernel_for).default(
        a, a.T, backend="triton"
    ).unique().tolist() == [192]
    assert launched == [None]


def save_a_config_that_raises(error, table, monkeypatch):
    def fail(*tensors, **options):
        raise error

    def prepare(op, problem, card, config=None):
        return fail if config else space.prepare(op, problem, card)

    table.add(vadd.OP, KEY, WIDE)
    monkeypatch.setattr(policy, "prepare", prepare)


@pytest.mark.parametrize(
    "error",
    [OutOfResources(2, 1, "shared memory"), RuntimeError("PassManager::run failed")],
    ids=["too large", "a compiler pass"],
)
def test_a_saved_config_that_does_not_launch_gives_way_to_the_default(table, monkeypatch, error):
    save_a_config_that_raises(error, table, monkeypatch)
    with pytest.warns(RuntimeWarning, match=rf"fails \({type(error).__name__}\); using the def"):
        add()


def test_a_saved_config_is_not_blamed_for_a_lack_of_memory(table, monkeypatch):
    save_a_config_that_raises(torch.OutOfMemoryError(), table, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        add()


def test_details_that_gain_are_combined(timer):
    gains = {"block_bytes": 8192, "loads": ".cg", "stores": ".cs"}
    timer.seconds = lambda config: 0.9 ** sum(getattr(config, x) == gains[x] for x in gains)
    outcome = run_search(timer)
    assert outcome.config == replace(DEFAULT, **gains)
    assert (outcome.before, outcome.after) == (1, 0.9**3)


@pytest.mark.parametrize("by_timing", [(0.99, 0.99, 0.99), (0.5, 0.5, 0.99)], ids=["small", "luck"])
def test_the_default_stays_unless_beaten_clearly_and_twice(timer, by_timing):
    timer.seconds = lambda config: by_timing[len(timer.calls) - 1] if config == WIDE else 1.0
    assert run_search(timer).config is None


@pytest.mark.parametrize("fault", ["one bit", "a gap", "a stray write", "no launch"])
def test_a_faulty_config_never_wins(timer, monkeypatch, fault):
    def prepare(op, problem, card, config=None):
        kernel = space.prepare(op, problem, card, config)

        def faulty(out, a, b, **options):
            last = out[-1].clone()
            kernel(out, a, b, **options)
            if fault == "one bit":
                out.view(torch.int32)[500] ^= 1
            elif fault == "a gap":
                out[-1] = last
            elif fault == "a stray write":
                out.as_strided((1001,), (1,))[-1] = 0
            else:
                raise OutOfResources(2, 1, "shared memory")

        return faulty if config == WIDE else kernel

    monkeypatch.setattr(search, "prepare", prepare)
    outcome = run_search(timer)
    assert outcome.config is None and list(outcome.rejected) == [WIDE]
    assert ("shared memory" if fault == "no launch" else "changes") in outcome.rejected[WIDE]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float64])
def test_scratch_has_the_layouts_of_the_call_and_none_of_its_memory(dtype):
    base, seen = torch.zeros(40, 50, dtype=dtype, device=DEVICE), []
    models = [base[1:, 3:], base[:39, 1:48:2].T, base[0, :1].expand(5, 5), base[:, :0]]
    scratch = Scratch(models[0], [*models[1:], None], {}, DEVICE)
    scratch.run(lambda *tensors: seen.extend(tensors))
    assert seen.pop() is None
    for found, model in zip(seen, models, strict=True):
        assert (found.shape, found.stride(), found.dtype) == (model.shape, model.stride(), dtype)
        assert found.data_ptr() % 16 == model.data_ptr() % 16
        assert found.untyped_storage().data_ptr() != base.data_ptr()
    assert len(set(seen[1].flatten().tolist())) > 1


@pytest.mark.parametrize("real_timer", [timers.in_bursts, timers.in_graphs])
@pytest.mark.parametrize("seconds", [5e-6, 2e-4, 1e-2])
def test_timers_give_seconds_per_call(monkeypatch, real_timer, seconds):
    clock = []

    def elapsed(call):
        clock.clear()
        call()
        return sum(clock)

    def cold(calls, budget):
        return {name: elapsed(call) for name, call in calls.items()}

    def graph(calls, budget):
        assert real_timer is timers.in_graphs and seconds < 1e-5
        return {name: elapsed(turns[1]) for name, turns in calls.items()}

    monkeypatch.setattr(timing, "cold", cold)
    monkeypatch.setattr(timing, "graph", graph)
    monkeypatch.setattr(timing, "rotation", lambda size: 3)
    kernels = {n: lambda out, n=n: clock.append(n * seconds) for n in (1, 2)}
    found = real_timer(kernels, Scratch(torch.empty(4, device=DEVICE), [], {}, DEVICE), 0.01)
    assert found == pytest.approx({1: seconds, 2: 2 * seconds})


def test_the_summary_names_the_table(table, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(Table, "of", lambda device: table)
    assert "no table; `pmpp tune` makes one" in policy.summary()
    table.add(vadd.OP, KEY, WIDE)
    table.add(vadd.OP, "another", None)
    assert policy.summary() == f"{table.path}, with a faster config for 1 of 2 buckets"
    table.path.write_text("?")
    assert "is ignored, since it is not JSON" in policy.summary()
    monkeypatch.setenv("PMPP_AUTOTUNE", "0")
    assert policy.summary() == "default configs, since PMPP_AUTOTUNE is 0"


@pytest.fixture
def command(monkeypatch):
    """`pmpp tune vadd`, on two small samples."""
    few = [samples.sample(vadd.OP, "small", *2 * [meta(x, 1000)]) for x in FLOATS]
    monkeypatch.setattr(tune, "samples_of", lambda op: few)
    monkeypatch.setattr(tune, "_device", lambda: DEVICE)
    return lambda: tune.run(argparse.Namespace(op="vadd"))


def test_the_command_reports_and_saves_each_bucket(command, timer, table, capsys):
    table.folder.mkdir()
    table.path.write_text("?")
    timer.seconds = lambda config: 4e-6 if config == WIDE and len(timer.calls) <= 3 else 5e-6
    assert command() == 0
    output, progress = capsys.readouterr()
    assert "Replacing" in progress and re.search(r"\[2/2 \d+s\] vadd float16 small", progress)
    first, second, last = output.splitlines()
    assert first == "vadd dense 32-bit <=1MiB: 5.0 us -> 4.0 us, 1.25x, with block_bytes=8192"
    assert second.startswith("vadd dense 16-bit <=1MiB: 5.0 us; none of")
    assert last == f"1 of 2 buckets got a faster config. Saved in {table.path}"
    assert table.read(vadd.OP) == {KEY: WIDE, "dense 16-bit <=1MiB": None}


def test_the_command_skips_what_does_not_fit_in_memory(command, timer, table, capsys):
    def seconds(config):
        if len(timer.calls) == 1:
            raise torch.OutOfMemoryError
        return 1.0

    timer.seconds = seconds
    assert command() == 0
    assert "skipped: too little free GPU memory" in capsys.readouterr().err
    assert list(table.read(vadd.OP)) == ["dense 16-bit <=1MiB"]


@pytest.mark.parametrize("obstacle", ["set PMPP_CACHE_DIR", "a newer pmpp", "PMPP_AUTOTUNE is '2'"])
def test_the_command_stops_before_work_that_would_be_lost(
    command, timer, table, monkeypatch, obstacle
):
    if "CACHE" in obstacle:
        table.folder.touch()
    elif "newer" in obstacle:
        table.folder.mkdir()
        table.path.write_text('{"format": 2}')
    else:
        monkeypatch.setenv("PMPP_AUTOTUNE", "2")
    with pytest.raises(CommandError, match=obstacle):
        command()
    assert timer.calls == []


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there is a GPU")
def test_nothing_is_tuned_without_a_gpu(tuning_on, table):
    add()
    assert not table.path.exists() and policy.summary().startswith("no table")
    with pytest.raises(CommandError, match="the Triton back end cannot run"):
        tune.run(argparse.Namespace(op=None))


@pytest.mark.gpu
def test_a_real_search_waits_for_the_end_of_a_capture(tuning_on, table, no_dead_graphs):
    kernels, graph = Kernels(vadd.OP, policy.kernel_for), torch.cuda.CUDAGraph()
    a, b = torch.ones(1000, device=DEVICE), torch.ones(1000, device=DEVICE)
    with torch.cuda.graph(graph):
        kernels.out(a, b, out=a, backend="triton")
    assert table.read(vadd.OP) == {}
    graph.replay()
    assert a.tolist() == [2] * 1000
    kernels.out(a, b, out=a, backend="triton")
    assert a.tolist() == [3] * 1000 and list(table.read(vadd.OP)) == [KEY]


@pytest.mark.gpu
def test_the_command_with_real_timers(command, table, capsys, no_dead_graphs):
    assert command() == 0
    assert "left out" not in capsys.readouterr().err
    assert len(table.read(vadd.OP)) == 2
