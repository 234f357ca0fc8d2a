"""`convert(model, fuse=True)` on `transformers` models."""

import copy
import logging
import pickle
import subprocess
import sys

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE, pmpp_calls
from support.tiny_models import MIXTURES, VOCABULARY, build
from torch.nn.utils import parametrize

import pmpp

DENSE = ["llama", "qwen2", "qwen3", "mistral"]
GATED = "pmpp::gated_matmul"
EXPERTS = ["pmpp::_spread_tokens", GATED, "pmpp::grouped_matmul", "pmpp::_combine_rows"]


def pair(name, dtype=torch.float32, **changes):
    """A model, and a fused copy of it."""
    model = build(name, dtype, DEVICE, **{"num_hidden_layers": 1, **changes})
    return model, pmpp.nn.convert(copy.deepcopy(model), fuse=True)


def logits(model, length=9):
    tokens = torch.arange(2 * length, device=DEVICE).view(2, -1) * 37 % VOCABULARY
    return model(tokens, use_cache=False).logits


def ops_of(model):
    with torch.no_grad():
        return [*dict.fromkeys(x for x in pmpp_calls(lambda: logits(model)) if x in EXPERTS)]


def assert_close(actual, expected, share=1e-5):
    assert (actual - expected).float().norm() <= share * expected.float().norm()


def block_of(model):
    block = model.model.layers[0].mlp
    return getattr(block, "experts", block)


@pytest.mark.parametrize("name", [*DENSE, *MIXTURES])
def test_same_logits_gradients_and_state(name):
    model, fused = pair(name)
    assert ops_of(fused) == (EXPERTS if name in MIXTURES else [GATED])
    assert list(fused.state_dict()) == list(model.state_dict())
    assert fused.config.to_dict() == model.config.to_dict()
    found, expected = logits(fused), logits(model)
    assert_close(found, expected)
    for each in found, expected:
        each.sin().sum().backward()
    for ours, theirs in zip(fused.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-4)


@pytest.mark.parametrize("name", ["llama", *MIXTURES])
def test_bf16_and_autocast_in_a_block(name):
    model, fused = (each.model.layers[0].mlp for each in pair(name))
    x = torch.randn(2, 5, 256, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = fused(x), model(x)
    assert found.dtype == expected.dtype
    assert_close(found, expected, 0.02)
    assert_close(fused.bfloat16()(x.bfloat16()), model.bfloat16()(x.bfloat16()), 0.02)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_activations(name, activation):
    model, fused = pair(name, hidden_act=activation)
    assert (GATED in ops_of(fused)) == (activation != "relu2")
    assert_close(logits(fused), logits(model))


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class Special(torch.Tensor):
    pass


def double_output(layer):
    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)


def make_special(layer, name):
    setattr(layer, name, torch.nn.Parameter(getattr(layer, name).data.as_subclass(Special)))


def add_bias(layer):
    layer.bias = torch.nn.Parameter(torch.ones_like(layer.weight[:, 0]))


def wrap_up(block):
    block.up_proj = torch.nn.Sequential(block.up_proj, Doubled())


def swap_halves(block):
    block._apply_gate = lambda both: both.chunk(2, -1)[0] * block.act_fn(both.chunk(2, -1)[1])


CHANGES = [
    ("llama", lambda block: double_output(block.gate_proj)),
    ("llama", lambda block: double_output(block.down_proj)),
    ("llama", lambda block: double_output(block.act_fn)),
    ("llama", lambda block: setattr(block.act_fn, "forward", torch.tanh)),
    ("llama", lambda block: make_special(block.up_proj, "weight")),
    ("llama", lambda block: add_bias(block.up_proj)),
    ("llama", wrap_up),
    ("llama", lambda x: parametrize.register_parametrization(x.gate_proj, "weight", Doubled())),
    ("mixtral", double_output),
    ("mixtral", lambda block: double_output(block.act_fn)),
    ("mixtral", lambda block: make_special(block, "gate_up_proj")),
    ("mixtral", lambda block: parametrize.register_parametrization(block, "down_proj", Doubled())),
    ("mixtral", swap_halves),
]


@pytest.mark.parametrize(("name", "change"), CHANGES)
def test_a_block_that_is_changed_later_runs_unfused(name, change):
    model, fused = pair(name)
    for each in model, fused:
        change(block_of(each))
    assert ops_of(fused) == []
    assert_close(logits(fused), logits(model))


def test_eager_experts_stay_eager_when_unfused():
    model, fused = pair("qwen3_moe", experts_implementation="eager")
    assert ops_of(fused) == EXPERTS
    for each in model, fused:
        swap_halves(block_of(each))  # The eager loop does not call it.
    assert_close(logits(fused), logits(model))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_block_with_another_computation_is_not_fused(when, monkeypatch):
    def swapped(self, x):
        result = self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))
        return result

    model, fused = pair("llama")
    monkeypatch.setattr(type(block_of(model)), "forward", swapped)
    if when == "before":
        fused = pmpp.nn.convert(copy.deepcopy(model), fuse=True)
    assert ops_of(fused) == []
    assert_close(logits(fused), logits(model))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_copies_stay_fused_and_revert_undoes_it(name):
    model, fused = pair(name)
    pmpp.nn.convert(fused, fuse=True)
    for each in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert GATED in ops_of(each)
        pmpp.nn.revert(each)
        assert [*map(type, each.modules())] == [*map(type, model.modules())]
        assert each.get_experts_implementation() == model.get_experts_implementation()
        assert_same_bits(logits(each), logits(model))
    assert GATED in ops_of(fused)


def test_the_share_counts_the_experts(caplog):
    with caplog.at_level(logging.INFO, "pmpp.nn"):
        pair("mixtral")
    assert "reached 100.0%" in caplog.text  # All but the router's 1,024 weights.


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_log_counts_only_blocks_that_run_fused(name, caplog):
    model = build(name, torch.float32, DEVICE)
    block_of(model).act_fn.forward = torch.tanh
    with caplog.at_level(logging.INFO, "pmpp.nn"):
        pmpp.nn.convert(model, fuse=True)
    assert caplog.messages[-1].endswith("fused 1 of its 2 gated MLPs and expert blocks")
    assert ("reached 100.0%" in caplog.text) == (name == "llama")


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_compile_export_and_generate(name):
    model, fused = pair(name)
    block, x = fused.model.layers[0].mlp, torch.randn(2, 5, 256, device=DEVICE)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_bits(compiled(x), block(x))
    assert any("gated_matmul" in name for name in pmpp_calls(lambda: compiled(x)))
    with torch.no_grad():
        program = torch.export.export(block, (x,))
    assert "pmpp.gated_matmul" in str(program.graph)
    prompt = torch.tensor([[5, 6, 7]], device=DEVICE)
    assert torch.equal(*(each.generate(prompt, max_new_tokens=3) for each in (model, fused)))


def test_transformers_is_not_needed():
    code = (
        "import sys, torch, pmpp; pmpp.nn.convert(torch.nn.Linear(2, 2), fuse=True); "
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(TypeError, match="fuse is 'no'"):
        pmpp.nn.convert(torch.nn.Linear(2, 2), fuse="no")
