"""Layers whose `forward` the `kernels` package has replaced, in the mode and under `convert`."""

# ruff: noqa: F811

import copy
import dataclasses
import functools
import logging
import pickle
import threading
import types

import pytest
import torch
from support import assert_same_bits, run_python
from support.invariance import device, pmpp_calls  # noqa: F401
from support.tiny_models import build

import pmpp
from pmpp.integrations.transformers import hub_layers
from pmpp.invariance import warning

kernels = pytest.importorskip("kernels")


# The stand-ins are wrong on purpose, so that a result shows which `forward` ran.
class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return hidden_states.tanh()


class HubSilu(torch.nn.Module):
    def forward(self, input):
        return input.sin()


def hub_rotary(factor):
    class HubRotary(torch.nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return factor * q, k  # A closure, as `kernels` makes of a Hub function.

    return HubRotary


@dataclasses.dataclass(frozen=True)
class Repository:
    """What `kernels` needs of a repository, with nothing to download."""

    layer: type

    def load(self):
        return self.layer


LAYERS = {"RMSNorm": HubNorm, "SiLU": HubSilu, "rotary_pos_emb": hub_rotary(-1)}


@pytest.fixture(autouse=True)
def hub(monkeypatch, device):
    """The stand-ins take the place of the Hub's kernels in the library's default mapping."""
    from transformers.integrations import hub_kernels

    mapping = {name: {device: Repository(layer)} for name, layer in LAYERS.items()}
    monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        yield mapping


@pytest.fixture
def plain(device):
    return build("qwen3", torch.float32, device, num_hidden_layers=1)


def kernelized(model, device):
    return kernels.kernelize(copy.deepcopy(model), mode=kernels.Mode.INFERENCE, device=device)


@torch.no_grad()
def logits(model, device):
    return model(torch.arange(2, 12, device=device).view(2, 5), use_cache=False).logits


def state_of(model):
    layers = [*model.modules(), *model.model.layers[0].self_attn._kernel_funcs.values()]
    functions = [each.forward.__code__ for each in LAYERS.values()]
    return functions, [(type(each), dict(vars(each))) for each in layers]


@pytest.mark.parametrize("name", LAYERS)
def test_the_mode_runs_the_torch_forward_and_leaves_no_trace(plain, hub, name, device):
    with kernels.use_kernel_mapping({name: hub[name]}, inherit_mapping=False):
        model = kernelized(plain, device)
    before, state = logits(model, device), state_of(model)
    assert not before.allclose(logits(plain, device), atol=0.01)
    with pmpp.batch_invariant():
        assert_same_bits(logits(model, device), logits(plain, device))
    assert state_of(model) == state
    assert_same_bits(logits(model, device), before)


def from_pretrained(plain, device, folder):
    plain.save_pretrained(folder)
    return type(plain).from_pretrained(folder, device_map=device)  # Hub kernels are the default.


def with_accelerate_hooks(*arguments):
    hooks, model = pytest.importorskip("accelerate.hooks"), from_pretrained(*arguments)
    for layer in model.modules():
        hooks.add_hook_to_module(layer, hooks.ModelHook())
    return model


def with_accelerate_hooks_removed(*arguments):
    model = with_accelerate_hooks(*arguments)
    return pytest.importorskip("accelerate.hooks").remove_hook_from_module(model, recurse=True)


WAYS_IN = {
    "from_pretrained": from_pretrained,
    "train and eval": lambda *arguments: from_pretrained(*arguments).train().eval(),
    "copy": lambda *arguments: copy.deepcopy(from_pretrained(*arguments)),
    "hooks": with_accelerate_hooks,
    "hooks, train and eval": lambda *arguments: with_accelerate_hooks(*arguments).train().eval(),
    "hooks removed": with_accelerate_hooks_removed,
}


@pytest.mark.parametrize("in_mode", [False, True])
@pytest.mark.parametrize("way", WAYS_IN)
def test_each_way_in(plain, way, in_mode, tmp_path, device):
    on_hub = logits(kernelized(plain, device), device)
    model = None if in_mode else WAYS_IN[way](plain, device, tmp_path)
    with pmpp.batch_invariant():
        model = model or WAYS_IN[way](plain, device, tmp_path)
        assert_same_bits(logits(model, device), logits(plain, device))
    assert_same_bits(logits(model, device), on_hub)
    if way == "hooks removed":
        assert model.model.norm.forward.__func__ is HubNorm.forward


def test_a_pickle_made_in_the_mode_is_like_any_other(plain, hub, device):
    with kernels.use_kernel_mapping({"SiLU": hub["SiLU"]}, inherit_mapping=False):
        model = kernelized(plain, device)
    expected = logits(pickle.loads(pickle.dumps(model)), device)
    with pmpp.batch_invariant():
        opened = pickle.loads(pickle.dumps(model))
        assert_same_bits(logits(opened, device), logits(plain, device))
    assert_same_bits(logits(opened, device), expected)
    pmpp.nn.convert(opened, fuse=True)
    assert "pmpp::gated_matmul" in pmpp_calls(lambda: logits(opened, device))


def test_a_kernel_that_is_first_loaded_in_the_mode(plain, device):
    class Negated(torch.nn.Module):
        def forward(self, input):
            return -input

    x, mapping = torch.randn(4, device=device), {"SiLU": {device: Repository(Negated)}}
    with pmpp.batch_invariant(), kernels.use_kernel_mapping(mapping):
        layer = kernelized(plain.model.layers[0].mlp.act_fn, device)
        assert layer(x).equal(torch.nn.functional.silu(x))
    assert layer(x).equal(-x)


def test_a_layer_with_no_torch_forward_keeps_its_kernel_and_warns(plain, monkeypatch, device):
    """`transformers` puts a kernel's `...Layout` class in the model, with an empty `forward`."""
    from transformers import KernelConfig
    from transformers.integrations import hub_kernels

    layout = type("HubNormLayout", (torch.nn.Module,), {})
    monkeypatch.setitem(globals(), layout.__name__, layout)
    monkeypatch.setattr(hub_kernels, "LayerRepository", lambda **_: Repository(HubNorm))
    monkeypatch.setattr(hub_kernels, "register_patch_mapping", lambda *_, **__: None)
    config = KernelConfig({"Qwen3RMSNorm": "stand/in:HubNorm"})
    hub_kernels.register_kernel_replacements_and_fusions(type(plain), plain.config, config)
    with kernels.use_kernel_mapping({"HubNorm": {device: Repository(HubNorm)}}):
        layer, x = kernelized(layout(), device), torch.randn(4, device=device)
    monkeypatch.setattr(warning, "WARNED", set())
    with pmpp.batch_invariant(), pytest.warns(RuntimeWarning, match="HubNormLayout runs its Hub"):
        assert layer(x).equal(x.tanh())


def test_an_unknown_version_of_kernels_gets_a_warning(plain, monkeypatch, device):
    monkeypatch.delattr(hub_layers._installer(), "_CACHED_LAYER")
    monkeypatch.setattr(warning, "WARNED", set())
    expected = logits(plain, device)
    with pytest.warns(RuntimeWarning, match="cannot turn off the Hub"), pmpp.batch_invariant():
        torch.testing.assert_close(logits(plain, device), expected, atol=1e-4, rtol=0)


def test_a_wrapper_of_the_users_still_runs(plain, device):
    layer, x = kernelized(plain.model.layers[0].mlp.act_fn, device), torch.randn(4, device=device)
    inner = layer.forward
    layer.forward = types.MethodType(functools.wraps(inner)(lambda _, x: -inner(x)), layer)
    with pmpp.batch_invariant():
        assert HubSilu()(x).equal(x.sin())
        assert layer(x).equal(-torch.nn.functional.silu(x))
    assert layer(x).equal(-x.sin())


def test_a_thread_outside_the_mode_keeps_the_hub_forward(plain, device):
    layer, x = kernelized(plain.model.layers[0].mlp.act_fn, device), torch.randn(4, device=device)
    results = []
    thread = threading.Thread(target=pmpp.batch_invariant(False)(lambda: results.append(layer(x))))
    with pmpp.batch_invariant():
        thread.start()
        thread.join()
        assert layer(x).equal(torch.nn.functional.silu(x))
    assert results[0].equal(x.sin())


def test_compiled_code_follows_the_mode(plain, device):
    graphs, model = [], kernelized(plain, device)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for enabled in False, True, False, True:
        with pmpp.batch_invariant(enabled):
            assert_same_bits(logits(compiled, device), logits(plain if enabled else model, device))
    assert ["tanh" in code for code in graphs] == [True, False]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_in_the_mode_holds_no_hub_kernel(plain, strict, device):
    layer, x = kernelized(plain, device).model.layers[0], torch.randn(1, 3, 256, device=device)
    rotary = plain.model.rotary_emb(x, torch.arange(3, device=device)[None])
    with pmpp.batch_invariant(), torch.no_grad():
        program = torch.export.export(layer, (x,), {"position_embeddings": rotary}, strict=strict)
    expected = plain.model.layers[0](x, position_embeddings=rotary)
    result = program.module()(x, position_embeddings=rotary)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_convert_fuses_and_revert_undoes_it(name, hub, caplog, device):
    plain = build(name, torch.float32, device, num_hidden_layers=1)
    with kernels.use_kernel_mapping({"SiLU": hub["SiLU"]}, inherit_mapping=False):
        model = kernelized(plain, device)
    before, state = logits(model, device), state_of(model)
    with caplog.at_level(logging.INFO, "pmpp.nn"):
        pmpp.nn.convert(model, fuse=True)
    assert "fused 1 of its 1" in caplog.text
    assert "pmpp::gated_matmul" in pmpp_calls(lambda: logits(model, device))
    torch.testing.assert_close(logits(model, device), logits(plain, device), atol=1e-4, rtol=0)
    assert_same_bits(logits(pmpp.nn.revert(model), device), before)
    assert state_of(model) == state

    block = pmpp.nn.convert(model, fuse=True).model.layers[0].mlp
    compiled, x = torch.compile(block, backend="eager", fullgraph=True), torch.randn(1, 3, 256)
    assert_same_bits(compiled(x.to(device)), block(x.to(device)))


@pytest.mark.slow
def test_the_libraries_may_be_imported_in_the_mode():
    run_python("""
        import sys, torch, pmpp
        with pmpp.batch_invariant():
            assert not {"kernels", "transformers"} & {*sys.modules}
            from integrations.test_hub_layers import HubSilu, Repository, kernelized, kernels
            from transformers.activations import SiLUActivation
            from transformers.integrations import moe

            with kernels.use_kernel_mapping({"SiLU": {"cpu": Repository(HubSilu)}}):
                layer, x = kernelized(SiLUActivation(), "cpu"), torch.ones(1)
            assert layer(x).equal(torch.nn.functional.silu(x))
            chosen = moe.ALL_EXPERTS_FUNCTIONS.get_interface("batched_mm", None)
            assert chosen is moe.grouped_mm_experts_forward
        assert layer(x).equal(x.sin())
    """)
