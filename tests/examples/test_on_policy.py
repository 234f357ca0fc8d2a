"""The claims of examples/on_policy.py, with a small model that is built from its config."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.invariance import DEVICE, device, invariant_device  # noqa: F401
from support.tiny_models import build

import pmpp

pytest.importorskip("peft")

EXAMPLE = Path(__file__).parents[2] / "examples" / "on_policy.py"
ON_GPU = DEVICE == "cuda"
#: The stand-ins for the mode's kernels on the CPU are slow.
SIZES = f"--steps 2 --prompts 2 --group {4 if ON_GPU else 2} --tokens {40 if ON_GPU else 4}".split()
SMALLER = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import ByT5Tokenizer

    path = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    model = build("llama", torch.float32, "cpu", vocab_size=131, **({} if ON_GPU else SMALLER))
    model.save_pretrained(path)
    ByT5Tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture
def example(folder, monkeypatch, capsys, no_dead_graphs):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["example", folder, *SIZES, *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def inexact_ratios(output):
    return [int(count) for count in re.findall(r"(\d+) of \d+ ratios are not 1", output)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:pmpp")
def test_the_mode_makes_every_ratio_one_and_two_runs_alike(invariant_device, example):  # noqa: F811
    off, on = example().split("Mode on, run 1:")
    assert len(inexact_ratios(off)) == 4 and any(inexact_ratios(off))
    assert inexact_ratios(on) == [0] * 4 and "Mode on: 0 of " in on


@pytest.mark.slow
def test_it_learns_with_one_compiled_graph_and_stops_at_the_end(invariant_device):  # noqa: F811
    def share_of_odd(tokens):
        return sum(each % 2 for each in tokens) / len(tokens)

    model = build("llama", torch.float32, "cpu", vocab_size=16, **SMALLER).to(invariant_device)
    trainer_class = runpy.run_path(str(EXAMPLE))["Trainer"]
    trainer = trainer_class(model, share_of_odd, 8, width=3, length=6, end=5)
    trainer.optimizer.param_groups[0]["lr"] = 0.02
    sampler = trainer.sample
    sampler.decode = torch.compile(sampler.next_tokens, fullgraph=True, backend="aot_eager")
    with pmpp.batch_invariant(), torch._dynamo.config.patch(error_on_recompile=True):
        steps = [trainer.step([[2, 3, 4], [7]], number) for number in range(8)]
    assert all((ratios == 1).all() for _, ratios in steps)
    first, last = ([each.tokens for each in steps[index][0]] for index in (0, -1))
    assert sum(map(share_of_odd, last)) > sum(map(share_of_odd, first)) + 3
    assert min(map(len, first)) < 6 and not any(5 in each[:-1] for each in first)


@pytest.mark.slow
def test_two_ranks_give_what_one_gives(example, folder):
    """They share a device. On a CPU, where the mode does nothing, only the tokens are compared."""
    loopback = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    torchrun = [sys.executable, *f"-m torch.distributed.run --nproc-per-node 2 {loopback}".split()]
    first_gpu = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": first_gpu}
    command = [*torchrun, EXAMPLE, folder, *SIZES, "--mode", "on"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    pattern = r"(?:tokens|log-probabilities|weights) [0-9a-f]{8}" if ON_GPU else r"tokens \w{8}"
    two, one = (re.findall(pattern, each) for each in (done.stdout, example("--mode", "on")))
    assert two == one and len(one) == (9 if ON_GPU else 4)
    assert inexact_ratios(done.stdout) == [0] * 4 or not ON_GPU


def test_a_group_of_one_is_refused(example, capsys):
    with pytest.raises(SystemExit):
        example("--group", "1")
    assert "--group is 1; it must be at least 2" in capsys.readouterr().err
