"""The mode's promise for the mixtures of experts of `transformers`."""

# ruff: noqa: F811

import threading

import pytest
import torch
from support import assert_same_bits
from support.invariance import device, pmpp_calls  # noqa: F401
from support.matmul import DTYPES
from support.tiny_models import MIXTURES, build, in_steps, new_cache, padded, sequences

import pmpp
from pmpp.integrations.transformers import invariant_experts
from pmpp.invariance import warning

pytestmark = pytest.mark.filterwarnings("error:pmpp")


def test_transformers_stays_on_the_grouped_product(device):
    model = build("mixtral", torch.float32, device, experts_implementation="batched_mm")
    block, x = model.model.layers[0].mlp, torch.randn(1, 1, 256, device=device)
    with pmpp.batch_invariant():
        assert "pmpp::grouped_matmul" in pmpp_calls(lambda: block(x))
    with torch.autograd.profiler.profile() as profile:
        block(x)
    assert "aten::bmm" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("name", ["batched_mm", "deepgemm", "sonicmoe"])
def test_only_threads_in_the_mode_are_pinned(name, device):
    registry, chosen = pytest.importorskip(invariant_experts.MODULE).ALL_EXPERTS_FUNCTIONS, []

    def choose():
        chosen.append(registry.get_interface(name, None))

    with pmpp.batch_invariant():
        (thread := threading.Thread(target=pmpp.batch_invariant(False)(choose))).start()
        thread.join()
        choose()
    choose()
    assert chosen == [registry[name], registry["grouped_mm"], registry[name]]


@pytest.mark.parametrize("compiled", [False, True])
def test_fp8_experts_are_pinned_and_warn_once(compiled, device, monkeypatch):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    registry = fp8.ALL_FP8_EXPERTS_FUNCTIONS
    monkeypatch.setattr(warning, "WARNED", set())

    def mark_if_grouped(x):
        return x + (registry.get_interface("batched_mm", None) is registry["grouped_mm"])

    call = torch.compile(mark_if_grouped, backend="eager", fullgraph=True, disable=not compiled)
    with pmpp.batch_invariant():
        with pytest.warns(RuntimeWarning, match="FP8ExpertsInterface.*may depend on the batch"):
            assert call(torch.zeros(())) == 1
        assert mark_if_grouped(0) == 1
    assert call(torch.zeros(())) == 0


def block_and_rows(dtype, device):
    block = build("qwen3_moe", dtype, device, num_hidden_layers=1).model.layers[0].mlp
    return block, torch.randn(1, 5, 256, dtype=dtype, device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_compiled_experts_never_read_offsets_on_the_host(dtype, device):
    (block, x), graphs = block_and_rows(dtype, device), []
    compiled = torch.compile(block, backend=lambda g, _: graphs.append(g.code) or g, fullgraph=True)
    with pmpp.batch_invariant(), torch.no_grad():
        assert_same_bits(compiled(x), block(x))
    assert "pmpp.grouped_matmul" in graphs[0] and "grouped_mm_fallback" not in graphs[0]


@pytest.mark.gpu
@pytest.mark.usefixtures("no_dead_graphs")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_compiled_experts_are_captured(dtype):
    block, x = block_and_rows(dtype, "cuda")
    compiled, graph = torch.compile(block, fullgraph=True), torch.cuda.CUDAGraph()
    with pmpp.batch_invariant(), torch.no_grad():
        compiled(x)
        with torch.cuda.graph(graph):
            result = compiled(x)
        x.normal_()  # The tokens now choose other experts.
        graph.replay()
        assert_same_bits(result, compiled(x))
        expected = block(x).float()
    assert (result - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("experts", ["default", "eager", "fused"])
@pytest.mark.parametrize("name", MIXTURES)
def test_any_batch_and_decode(name, experts, dtype):
    """The model is wide enough that a product by one column would sum in several chunks."""
    changes = {"experts_implementation": "eager"} if experts == "eager" else {}
    model = build(name, dtype, "cuda", hidden_size=1280, initializer_range=0.03, **changes)
    if experts == "fused":
        pmpp.nn.convert(model, fuse=True)
    rows = sequences(4, 150, "cuda")
    batch, places = padded(rows, "left")
    with pmpp.batch_invariant():
        with torch.no_grad():
            alone = [model(row[None]).logits[0] for row in rows]
            stepped = in_steps(model, batch, (100, 48, 1, 1), new_cache(model, "dynamic", 0))
        trained = model.train()(**batch, use_cache=False).logits
        for place, expected in zip(places, alone, strict=True):
            assert_same_bits(stepped[place], expected)
            assert_same_bits(trained[place], expected)

        del batch["position_ids"]
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        sampled = model.eval().generate(**batch, suppress_tokens=[0], **options)
        whole = torch.cat([rows[0], sampled.sequences[0, -4:-1]])
        with torch.no_grad():
            expected = model(whole[None]).logits[0, -4:].float()
        assert_same_bits(torch.stack(sampled.logits)[:, 0], expected)
