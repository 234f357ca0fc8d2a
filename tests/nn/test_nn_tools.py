"""The layers beside the tools that people use on `torch.nn.Linear`."""

import copy
import io

import pytest
import torch
from support import needs_jit
from support.layers import mlp, run_counting
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pmpp

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def with_gradients(model, x):
    result = model(x)
    return result, torch.autograd.grad(result.float().square().sum(), [*model.parameters()])


def fused_and_plain(activation="gelu"):
    """The same function twice. In both, the layer is the module at index 1 of `modules()`."""
    fused = pmpp.nn.LinearActivation(64, 32, activation=activation)
    function = {"relu": torch.nn.ReLU(), "silu": torch.nn.SiLU(), "gelu": torch.nn.GELU()}
    layer = pmpp.nn.revert(copy.deepcopy(fused.linear))
    return fused, torch.nn.Sequential(layer, function.get(activation, torch.nn.GELU("tanh")))


class Negating(torch.Tensor):
    """Gives `F.linear` a meaning of its own, as quantised weights do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return -result.as_subclass(torch.Tensor) if function.__name__ == "linear" else result


def same(x):
    return x


@each_device
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("of_input", "of_weight", "of_bias"),
    [
        (torch.Tensor.to_sparse, same, same),
        (torch.Tensor.to_sparse_csr, same, same),
        (same, torch.Tensor.to_sparse_csr, lambda bias: None),
        (lambda x: x.as_subclass(Negating), same, same),
        (same, lambda x: x.as_subclass(Negating), same),
        (same, same, lambda x: x.as_subclass(Negating)),
        (torch.Tensor.cfloat,) * 3,
        (torch.Tensor.double,) * 3,
    ],
)
def test_what_the_op_does_not_serve_takes_torch(device, of_input, of_weight, of_bias):
    layer, x = pmpp.nn.Linear(8, 4, device=device), of_input(torch.randn(3, 8, device=device))
    weight, bias = of_weight(layer.weight.detach()), of_bias(layer.bias.detach())
    del layer.weight, layer.bias
    layer.weight, layer.bias = weight, bias
    assert_close(layer(x), torch.nn.functional.linear(x, weight, bias))


@each_device
@pytest.mark.parametrize("fused", [False, True])
def test_autocast_casts_a_weight_once(device, fused):
    layer = pmpp.nn.LinearActivation(64, 64, device=device, activation="relu")
    layer, saved = layer if fused else layer.linear, []
    x = torch.randn(2, 64, device=device, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, same)
    with torch.autocast(device, torch.bfloat16), hooks:
        results = [layer(x) for _ in range(5)]
    assert len(results) == sum(t.numel() == 64 * 64 for t in saved)
    assert len({t.data_ptr() for t in saved if t.numel() == 64 * 64}) == 1


@each_device
@pytest.mark.parametrize("first", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cached_cast_has_a_gradient_and_ends_with_its_region(device, first):
    layer, x = pmpp.nn.Linear(4, 4, False, device), torch.ones(2, 4, device=device)
    for value in 1, 2:
        layer.weight.data.fill_(value)
        with torch.autocast(device, torch.bfloat16):
            with first():
                assert layer(x).eq(4 * value).all()
            layer(x).sum().backward()
        assert layer.weight.grad.eq(2 * value).all()


@each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(device, reentrant):
    model, x = pmpp.nn.convert(mlp(device)), torch.randn(3, 64, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        _, expected = with_gradients(model, x)
        result = checkpoint(model, x, use_reentrant=reentrant)
    result.float().square().sum().backward()
    assert_close([each.grad for each in model.parameters()], expected, atol=0.02, rtol=0.02)


def without_saved_tensor_hooks(model, x):
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        return model(x)


@each_device
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: torch.func.vmap(model)(x),
        lambda model, x: torch.func.vmap(torch.func.jacrev(model))(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.func.functionalize(model)(x),
        pytest.param(lambda f, x: torch.jit.trace(f, x, check_trace=False)(x), marks=needs_jit),
        without_saved_tensor_hooks,
    ],
)
def test_transforms_under_autocast(device, use):
    theirs, x = mlp(device), torch.randn(3, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        ours = pmpp.nn.convert(copy.deepcopy(theirs))
        assert_close(use(ours, x), use(theirs, x), atol=0.01, rtol=0, check_dtype=False)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(
    "touch",
    [
        same,
        lambda layer: layer.register_forward_hook(lambda _, args, y: y - 1),
        lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] * 2),
        lambda layer: layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,)),
        lambda layer: setattr(layer, "forward", lambda x, forward=layer.forward: forward(x) - 1),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
    ],
)
def test_a_touched_layer_is_called(activation, touch):
    (fused, plain), x = fused_and_plain(activation), torch.randn(3, 64, requires_grad=True)
    touch(fused.linear), touch(plain[0])
    assert_close(with_gradients(fused, x), with_gradients(plain, x))


def test_an_untouched_layer_is_one_op_until_a_global_hook_wants_it():
    (fused, _), x, called = fused_and_plain(), torch.randn(3, 64), []
    expected = pmpp.matmul(x.half(), fused.half().linear.weight.T, fused.linear.bias)
    graph = torch.export.export(fused, (x.half(),)).graph
    assert "activation: gelu" in str(graph) and "aten.gelu" not in str(graph)
    with torch.nn.modules.module.register_module_forward_hook(lambda *all: called.append(all[2])):
        fused(x.half())
    assert called[0].equal(expected)


def test_linear_activation_names_a_bad_activation():
    with pytest.raises(ValueError, match=r"LinearActivation: activation must be .* not None"):
        pmpp.nn.LinearActivation(2, 3, activation=None)


def saved_and_loaded(model, x):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    classes = {type(module) for module in model.modules()}
    with torch.serialization.safe_globals([*classes]):
        assert b"pmpp.nn\nLinear\n" in file.getvalue()
        return torch.load(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: copy.deepcopy(model),
        saved_and_loaded,
        lambda model, x: torch.fx.symbolic_trace(model),
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_jit),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_jit),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
def test_copies_and_traces_run_on_the_op(tool):
    (fused, plain), first, x = fused_and_plain(), torch.nn.Linear(8, 64), torch.randn(3, 8)
    expected = plain(first(x))
    model = tool(pmpp.nn.convert(torch.nn.Sequential(first, fused)), x)
    model(x)
    assert_close(run_counting(model, x), (expected, 2))


@pytest.mark.parametrize("target", ["0.linear", "1"])
def test_lora_merges_to_the_same_function(target):
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(fused_and_plain()[0], pmpp.nn.Linear(32, 8))
    before = model(x := torch.randn(3, 64))
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    expected = adapted(x)
    assert not expected.allclose(before, atol=0.01)
    assert_close(run_counting(pmpp.nn.convert(adapted), x), (expected, 4))
    assert_close(run_counting(adapted.merge_and_unload(), x), (expected, 2))


@pytest.mark.parametrize("converted_first", [False, True])
def test_accelerate_offloads_a_converted_model(converted_first):
    accelerate = pytest.importorskip("accelerate")
    model, x = torch.nn.Sequential(fused_and_plain()[0], torch.nn.Linear(32, 8)), torch.randn(3, 64)
    expected = model(x)
    accelerate.cpu_offload(pmpp.nn.convert(model) if converted_first else model, "cpu")
    assert_close(run_counting(pmpp.nn.convert(model), x), (expected, 2))
    assert_close(run_counting(pmpp.nn.revert(model), x), (expected, 0))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_close(run_counting(pmpp.nn.convert(model), x), (expected, 2))


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_torchao_quantises_a_converted_model(config):
    quantization = pytest.importorskip("torchao.quantization")
    (fused, plain), last, x = fused_and_plain(), torch.nn.Linear(32, 8), torch.randn(32, 64)
    ours = pmpp.nn.convert(torch.nn.Sequential(fused, copy.deepcopy(last)))
    for model in ours, plain.append(last):
        quantization.quantize_(model, getattr(quantization, config)())
    assert ours(x).equal(plain(x))
    assert_close(torch.compile(ours, backend="eager", fullgraph=True)(x), plain(x))


def test_transformers_saves_and_loads_tied_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 5))
    expected = model(tokens).logits
    pmpp.nn.convert(model).save_pretrained(tmp_path)
    loaded = pmpp.nn.convert(transformers.GPT2LMHeadModel.from_pretrained(tmp_path))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_close(run_counting(lambda: loaded(tokens).logits), (expected, 1))
