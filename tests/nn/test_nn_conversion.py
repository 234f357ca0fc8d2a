"""`convert` takes effect whatever was done to the model before, and `revert` undoes it."""

import functools
import logging
import pickle
import types

import pytest
import torch
from support.layers import mlp, run_counting
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import pmpp


class Doubling:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return 2 * self.function(x)


def by_closure(layer):
    forward = layer.forward
    layer.forward = lambda x: 2 * forward(x)


def by_attribute(layer):
    layer.inner = layer.forward
    layer.forward = types.MethodType(lambda self, x: 2 * self.inner(x), layer)


def wrapping(wrap):
    return lambda layer: setattr(layer, "forward", wrap(layer.forward))


CHANGES = {
    "closure": by_closure,
    "attribute": by_attribute,
    "restored": wrapping(lambda f: f),
    "default": wrapping(lambda f: lambda x, f=f: 2 * f(x)),
    "keyword": wrapping(lambda f: lambda x, *, f=f: 2 * f(x)),
    "partial": wrapping(functools.partial),
    "partial's argument": wrapping(lambda f: functools.partial(lambda f, x: 2 * f(x), f)),
    "object": wrapping(Doubling),
    "object's method": wrapping(lambda f: Doubling(f).__call__),
    "decorators": wrapping(lambda f: torch.no_grad()(torch.autocast("cpu", enabled=False)(f))),
    "hook": lambda layer: layer.register_forward_hook(lambda _, args, y: 2 * y),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrized": parametrizations.weight_norm,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("converted_first", [False, True])
def test_both_directions_follow_a_changed_layer(change, converted_first, caplog):
    model, x = mlp(), torch.randn(3, 64)
    change((pmpp.nn.convert(model) if converted_first else model)[0])
    expected = model(x)
    with caplog.at_level(logging.INFO, "pmpp.nn"):
        assert_close(run_counting(pmpp.nn.convert(model), x), (expected, 2))
    assert "reached 100.0%" in caplog.messages[-1]
    assert_close(run_counting(pmpp.nn.revert(model), x), (expected, 0))
    assert "pmpp" not in repr(model)
    assert_close(run_counting(pmpp.nn.convert(model), x), (expected, 2))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_an_encoder_does_not_bypass_its_layers(padded):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 5, 64)
    mask = torch.arange(5) >= torch.tensor([[5], [2], [3]]) if padded else None
    expected, attributes = model(x, None, mask), dict(vars(model.layers[0]))
    converted = pickle.loads(pickle.dumps(pmpp.nn.convert(pmpp.nn.convert(model))))
    assert_close(run_counting(converted, x, None, mask), (expected, 4))
    assert pmpp.nn.revert(model)(x, None, mask).equal(expected)
    assert vars(model.layers[0]) == attributes


def test_the_share_that_was_reached_is_logged(caplog):
    model = torch.nn.Sequential(
        torch.nn.Embedding(1000, 10),  # No product.
        torch.nn.Embedding(20, 10),  # Tied, so it counts once.
        torch.nn.Linear(10, 20),
        torch.nn.Linear(10, 10),  # Replaced by a function of its own.
        torch.nn.MultiheadAttention(10, 1),
        torch.nn.Conv1d(10, 10, 1),
    )
    model[2].weight, model[3].forward = model[1].weight, torch.neg
    with caplog.at_level(logging.INFO, "pmpp.nn"):
        pmpp.nn.convert(model)
    expected = "pmpp.nn.convert reached 25.0% of the model's product weights (200 of 800)"
    assert caplog.messages == [expected]


def test_layers_print_as_ours():
    class Mine(pmpp.nn.Linear):
        pass

    assert "(0): pmpp.nn.Linear(in_features=64," in repr(pmpp.nn.convert(mlp()))
    assert repr(pmpp.nn.LinearActivation(1, 2, activation="relu")).startswith("pmpp.nn.LinearAct")
    assert repr(Mine(1, 2)).startswith("Mine(")


def test_a_lazy_layer_is_converted_once_it_has_run():
    layer, x = pmpp.nn.convert(torch.nn.LazyLinear(4)), torch.randn(2, 3)
    expected = layer(x)
    assert_close(run_counting(pmpp.nn.convert(layer), x), (expected, 1))


@pytest.mark.filterwarnings("ignore")
def test_revert_lets_exact_types_match():
    model = torch.nn.Sequential(*mlp(), pmpp.nn.LinearActivation(32, 8, activation="silu"))
    quantize = functools.partial(torch.ao.quantization.quantize_dynamic, dtype=torch.qint8)
    x, converted = torch.randn(3, 64), pmpp.nn.convert(model)
    expected = converted(x)
    quantized = quantize(pmpp.nn.revert(converted), {torch.nn.Linear})
    assert repr(quantized).count("DynamicQuantizedLinear") == 3
    assert_close(quantized(x), expected, atol=0.02, rtol=0)


def test_a_compiled_model_follows_both_directions():
    model, x = mlp(), torch.randn(3, 64)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    expected = compiled(x)
    for change, products in (pmpp.nn.convert, 2), (pmpp.nn.revert, 0):
        change(compiled)(x)
        assert_close(run_counting(compiled, x), (expected, products))
