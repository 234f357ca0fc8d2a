"""The promise under `torch.compile` and in CUDA graphs, and graphs that are kept apart by mode."""

import pytest
import torch
from support import assert_same_bits, run_python
from support.invariance import DEVICE, device, pmpp_calls  # noqa: F401
from support.tiny_models import build, in_steps, new_cache, padded, sequences
from torch.nn import functional

import pmpp

#: With RMS norm, rotary positions and grouped queries; and with layer norm and biases.
MODELS = [("llama", torch.bfloat16), ("gpt2", torch.float32)]
SETTINGS = {
    "static": {"dynamic": False},
    "dynamic": {"dynamic": True},
    "reduce-overhead": {"mode": "reduce-overhead", "dynamic": False},
}
LONGEST = 150

pytestmark = pytest.mark.filterwarnings("error:pmpp")


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("name", "dtype"), MODELS, ids=str)
def test_compiled_models(name, dtype, setting, no_dead_graphs):
    model = build(name, dtype, "cuda", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, **SETTINGS[setting])
    cache = new_cache(model, "static", LONGEST + 9)
    with pmpp.batch_invariant(), torch.no_grad():
        model(torch.ones(4, 1, dtype=torch.long, device="cuda"), past_key_values=cache)
        for place in range(4):  # The later rounds replay what the first ones recorded.
            rows = sequences(3, LONGEST, "cuda")
            rows.insert(place, torch.randint(2, 1000, (37,), device="cuda"))
            single, _ = padded([rows[place]], "left")
            alone = compiled(**single, use_cache=False).logits[0].clone()
            batch, places = padded(rows, "left")
            cache.reset()
            together = in_steps(
                compiled, batch, (LONGEST - 2, 1, 1), cache, mask_length=LONGEST + 9
            )
            assert_same_bits(together[places[place]], alone)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), MODELS, ids=str)
def test_models_in_a_cuda_graph(name, dtype, no_dead_graphs):
    model = build(name, dtype, "cuda")
    held, _ = padded(sequences(4, LONGEST, "cuda"), "left")
    graph = torch.cuda.CUDAGraph()
    with pmpp.batch_invariant(), torch.no_grad():
        model(**held, use_cache=False)
        with torch.cuda.graph(graph):
            logits = model(**held, use_cache=False).logits
        for side in ("left", "right", "both"):
            rows = sequences(4, LONGEST, "cuda")
            batch, places = padded(rows, side)
            for key, tensor in held.items():
                tensor.copy_(batch[key])
            graph.replay()
            for row, place in zip(rows, places, strict=True):
                assert_same_bits(logits[place], model(row[None]).logits[0])


def everything(x, weight):
    """One of each kind of op that Inductor would otherwise write, pad or decompose."""
    width = x.shape[-1:]
    y = functional.layer_norm(x @ weight, width) + functional.rms_norm(x, width)
    y = y + torch.bmm(y[:, None], weight.expand(len(x), -1, -1))[:, 0].softmax(-1)
    y = y + functional.normalize(y) + y.log_softmax(-1) + y.cumsum(-1)
    y = y + functional.group_norm(y, 3) + torch.addmm(x, y, weight, alpha=0.5, beta=2)
    return y, y.sum(-1), y.mean(-1), y.var(-1), y.logsumexp(-1), torch.mv(y, weight[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compiler_meets_no_product_or_reduction_of_torch(device, dynamic, monkeypatch):  # noqa: F811
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor import compile_fx

    monkeypatch.setattr("pmpp.compiler.nodes.DEVICE_TYPE", device)
    targets = []

    def record(graph, inputs):
        for node in graph.graph.nodes:  # Sums of integers are the same in any order.
            if getattr(node.meta.get("val"), "dtype", None) != torch.int64:
                targets.append(node.target)
        return graph

    x, weight = torch.randn(5, 33, device=device), torch.randn(33, 33, device=device)
    with pmpp.batch_invariant():
        backend = aot_autograd(fw_compiler=record, decompositions=compile_fx.select_decomp_table())
        actual = torch.compile(everything, backend=backend, dynamic=dynamic)(x, weight)
    torch.testing.assert_close(actual, everything(x, weight), rtol=1e-3, atol=1e-2)
    names = {str(target).split(".")[1] for target in targets if str(target).startswith("aten")}
    assert not [name for name in names if any(map(name.__contains__, ("mm", "sum", "mean", "var")))]
    assert torch.ops.pmpp.matmul.default in targets


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_ops(dynamic):
    x, weight = torch.randn(70, 999, device="cuda"), torch.randn(999, 999, device="cuda") / 30
    compiled = torch.compile(everything, dynamic=dynamic)
    with pmpp.batch_invariant():
        for whole, single in zip(
            compiled(x, weight), compiled(x[7:8].clone(), weight), strict=True
        ):
            assert_same_bits(single, whole[7:8])


@pytest.mark.parametrize("first", [False, True])
def test_a_graph_runs_only_in_the_mode_that_it_was_compiled_in(device, first):  # noqa: F811
    compiled = torch.compile(lambda x: (x @ x).sum(1), backend="aot_eager")
    x = torch.randn(8, 8, device=device)
    for on in (first, not first, first, not first):
        with pmpp.batch_invariant(on):
            compiled(x)
            assert ("pmpp::matmul" in pmpp_calls(lambda: compiled(x))) is on


@pytest.mark.slow
def test_graphs_on_disk_are_kept_apart(tmp_path):
    """The second pass finds the graphs of the first, as a later process would."""
    code = f"""
        import pytest, torch, pmpp
        from torch._dynamo.utils import counters
        from support.invariance import pmpp_calls, take_over_device
        take_over_device(pytest.MonkeyPatch())
        x = torch.randn(64, 64, device={DEVICE!r})
        for on in (False, True, False, True):
            torch._dynamo.reset()
            with pmpp.batch_invariant(on):
                compiled = torch.compile(lambda x: x @ x)
                compiled(x)
                print("pmpp::matmul" in pmpp_calls(lambda: compiled(x)))
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """
    output = run_python(code, TORCHINDUCTOR_CACHE_DIR=tmp_path)
    assert output.split()[-5:] == ["False", "True", "False", "True", "2"]


@pytest.mark.parametrize("spread", [0, 0.1])
@pytest.mark.parametrize("layer", ["std", "instance"])
def test_a_large_mean_does_not_swamp_the_spread(device, layer, spread):  # noqa: F811
    function = {"std": lambda x: x.std(-1), "instance": functional.instance_norm}[layer]
    x = 1000000.1 + spread * torch.randn(2, 3, 3001, device=device)
    with pmpp.batch_invariant():
        found = torch.compile(function, backend="aot_eager")(x)
    exact = function(x.double() - x.double().amin())
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=1e-5)
