import copy
import pickle

import pytest
import torch
from support.rules import ACTIVATIONS, assert_close
from torch.nn.utils import parametrizations, parametrize, prune

import pmpp

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def step(model, x):
    result = model(x)
    return result, *torch.autograd.grad(result, [*model.parameters()], torch.ones_like(result))


@each_device
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias", [False, True])
def test_linear_matches_torch(device, activation, bias):
    # An odd width, as GPT-2's vocabulary has, leaves the result and its gradient unaligned.
    ours = layer = pmpp.nn.Linear(16, 37, bias, device, torch.float16)
    if activation is not None:
        ours = pmpp.nn.LinearActivation(16, 37, bias, device, torch.float16, activation=activation)
        ours.load_state_dict(layer.state_dict())
    theirs = torch.nn.Linear(16, 37, bias, dtype=torch.float64)
    theirs.load_state_dict(layer.state_dict())
    theirs.register_forward_hook(lambda module, args, result: ACTIVATIONS[activation](result))
    x = torch.randn(2, 8, 16).half()
    expected = step(theirs, x.double())
    assert_close(step(ours, x.to(device)), expected)
    with torch.inference_mode():
        assert_close([ours(x.to(device))], expected[:1])


def test_only_linear_activation_has_an_activation():
    assert "activation='silu'" in repr(pmpp.nn.LinearActivation(2, 3, activation="silu"))
    with pytest.raises(TypeError, match="unexpected keyword argument 'activation'"):
        pmpp.nn.Linear(2, 3, activation="silu")


def test_an_attribute_named_activation_changes_nothing():
    layer, x = torch.nn.Linear(2, 2), torch.randn(8, 2)
    layer.activation, expected = "relu", layer(x)
    copied = pickle.loads(pickle.dumps(pmpp.nn.convert(layer)))
    assert type(copied) is pmpp.nn.Linear and vars(copied).keys() == vars(layer).keys()
    torch.testing.assert_close(copied(x), expected)


def as_an_old_pickle_opens(layer):
    opened = object.__new__(type(layer))
    opened.__setstate__({**vars(layer), "activation": "relu"})
    return opened


def test_hooks_of_an_old_pickle_see_what_they_saw():
    layer, x = pmpp.nn.Linear(4, 4), torch.randn(8, 4)
    prune.l1_unstructured(layer, "weight", 0.5)
    expected, state = layer(x).relu() - 1, copy.deepcopy(layer.state_dict())
    layer.register_forward_hook(lambda module, args, result: result - 1)
    opened = as_an_old_pickle_opens(layer)
    opened.linear.weight_orig.data.zero_()
    opened.load_state_dict(state)
    torch.testing.assert_close(opened(x), expected)


def test_an_old_pickle_with_its_own_forward_is_refused():
    layer = pmpp.nn.Linear(4, 4)
    layer.forward = layer.forward
    with pytest.raises(pickle.UnpicklingError, match="activation='relu' and a forward of its own"):
        as_an_old_pickle_opens(layer)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_linear_takes_nested_input(layout):
    theirs = torch.nn.Linear(4, 5)
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)

    def padded_step(layer):
        # Adding the two needs their ragged sizes to be known as the same.
        result = (layer(x) + theirs(x).detach()).to_padded_tensor(0.0)
        return result, *torch.autograd.grad(result.square().sum(), [*layer.parameters()])

    ours = pmpp.nn.convert(copy.deepcopy(theirs))
    torch.testing.assert_close(padded_step(ours), padded_step(theirs))


def test_linear_can_be_traced_symbolically():
    layer, x = pmpp.nn.LinearActivation(4, 5, activation="relu"), torch.randn(2, 4)
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(x), layer(x))


def test_products_are_counted():
    from torch.utils.flop_counter import FlopCounterMode

    layer = pmpp.nn.LinearActivation(4, 5, activation="gelu")
    x = torch.randn(2, 3, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 6 * 5 * 4
    with FlopCounterMode(display=False) as counter:
        pmpp.matmul(torch.ones(3, 4), torch.ones(4), out=torch.empty(3))
    assert counter.get_total_flops() == 2 * 3 * 4


def test_convert_changes_only_the_class():
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 4), torch.nn.Sequential(torch.nn.Linear(4, 5))
    )
    layer, calls = model[1][0], []
    layer.weight = model[0].weight
    original, parameters = copy.deepcopy(model), list(model.parameters())
    hook = layer.register_forward_hook(lambda _, args, result: calls.append(result.grad_fn.name()))

    assert pmpp.nn.convert(pmpp.nn.convert(model)) is model
    assert model[1][0] is layer and type(layer) is pmpp.nn.Linear
    assert layer.weight is model[0].weight
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    tokens = torch.tensor([[0, 3], [4, 1]])
    torch.testing.assert_close(step(model, tokens), step(original, tokens))
    assert calls == ["PmppMatmulBackward"]

    original.load_state_dict(model.state_dict(), strict=True)
    model.load_state_dict(original.state_dict(), strict=True)
    hook.remove()
    assert type(pickle.loads(pickle.dumps(model))[1][0]) is pmpp.nn.Linear


def test_convert_leaves_customised_layers_alone():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(pmpp.nn.convert(Doubled(2, 2))) is Doubled


def test_convert_keeps_a_parametrization():
    original = parametrizations.weight_norm(torch.nn.Linear(3, 4))
    layer, x = pmpp.nn.convert(copy.deepcopy(original)), torch.randn(2, 3)
    assert isinstance(layer, pmpp.nn.Linear) and not isinstance(original, pmpp.nn.Linear)
    torch.testing.assert_close(step(layer, x), step(original, x))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is pmpp.nn.Linear


def test_convert_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match="model must be"):
        pmpp.nn.convert({})


@pytest.mark.parametrize(("training", "products"), [(False, 2), (True, 6)])
def test_a_compiled_block_repeats_no_product(training, products):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    ops = []

    def record(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    block = torch.nn.Sequential(
        pmpp.nn.LinearActivation(4, 8, activation="gelu"), pmpp.nn.Linear(8, 4)
    )
    with torch.set_grad_enabled(training):
        result = torch.compile(block, backend=backend)(torch.randn(2, 3, 4, requires_grad=True))
    if training:
        result.backward(torch.ones_like(result))
    assert ops.count("pmpp.matmul.default") == products
    assert ops.count("aten.gelu.default") == training
    assert not [op for op in ops if "clone" in op or "copy" in op]
