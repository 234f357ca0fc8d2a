"""In training, the Hopper kernel writes an activation's input and its result at once."""

from functools import partial

import pytest
import torch
from support import assert_same_bits
from support.matmul import ACTIVATIONS, BFLOAT, HALF, normal
from support.rules import gradients, matmul
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pmpp
from pmpp.core.card import card_of
from pmpp.ops.matmul import rules

SMOOTH = ["gelu", "gelu_tanh", "silu"]


@pytest.fixture
def calls(monkeypatch):
    """Takes CPU tensors the same way, and lists the calls that went there."""
    seen, can_keep = [], rules._can_store_aux
    monkeypatch.setattr(rules, "_has_two_results", lambda call: True)
    monkeypatch.setattr(rules, "_can_store_aux", lambda c: can_keep(c) and not seen.append(c))
    return seen


@pytest.fixture
def hopper():
    if card_of(torch.device("cuda", 0)).arch != 90:
        pytest.skip("only the Hopper kernel has a second output")


@pytest.mark.parametrize("activation", ["relu", *SMOOTH])
def test_gradcheck(calls, activation):
    case = matmul("", (2, 2, 3), (3, 4), (4,), (2, 4), activation=activation)
    inputs = case.inputs()
    torch.testing.assert_close(gradients(case.op, inputs), gradients(case.oracle, inputs))
    assert len(calls) == 1
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(case.op, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(case.op, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("how", ["compiled", "checkpoint"])
def test_gradients(calls, how):
    case = matmul("", (5, 3), (3, 4), (4,), activation="silu")
    function = partial(checkpoint, case.op, use_reentrant=False)
    if how == "compiled":
        function = torch.compile(case.op, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = case.inputs()
    torch.testing.assert_close(gradients(function, inputs), gradients(case.oracle, inputs))
    assert calls


def test_a_compiled_tangent_beside_a_gradient(calls):
    def tangent(function, a, b):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(a, a * a), b)).tangent

    case = matmul("", (2, 3), (3, 4), activation="gelu")
    inputs = case.inputs()
    ours = partial(torch.compile(tangent, backend="aot_eager", fullgraph=True), case.op)
    theirs = partial(tangent, case.oracle)
    torch.testing.assert_close(gradients(ours, inputs), gradients(theirs, inputs))


def test_the_result_may_be_changed_in_place_and_is_not_saved(calls):
    case = matmul("", (2, 3), (3, 4), activation="gelu")
    inputs = case.inputs()
    ours, theirs = (gradients(lambda *x, f=f: f(*x).mul_(3), inputs) for f in case[1:3])
    torch.testing.assert_close(ours, theirs)
    assert calls


def test_a_residual_may_come_from_inference_mode(calls):
    with torch.inference_mode():
        residual = torch.ones(2)
    a = torch.zeros(2, 2, requires_grad=True)
    assert pmpp.matmul(a, a, None, residual, activation="gelu").eq(1).all() and calls


def test_its_flops_are_counted(calls):
    with FlopCounterMode(display=False) as counter:
        pmpp.matmul(torch.ones(7, 3), torch.ones(3, 5, requires_grad=True), activation="gelu")
    assert calls and counter.get_total_flops() == 2 * 3 * 5 * 7


@pytest.mark.gpu
@pytest.mark.parametrize("activation", SMOOTH)
@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("n", [1, 1000, 1501])
def test_a_row_keeps_its_bits_in_training(hopper, activation, dtype, n):
    draw = partial(normal, dtype=dtype, device="cuda")
    x, weight, bias = draw(2048, 136) / 8, draw(n, 136).requires_grad_(), draw(n)
    layer = partial(pmpp.matmul, b=weight.T, bias=bias, backend="cuda")
    whole = layer(x, activation=activation)
    assert whole.grad_fn.name() == "PmppMatmulActivatedBackward"
    expected = ACTIVATIONS[activation](layer(x).double())
    torch.testing.assert_close(whole.double(), expected, rtol=torch.finfo(dtype).eps, atol=2e-6)
    for m in 1, 2, 17, 129:
        assert_same_bits(layer(x[:m], activation=activation), whole[:m])


@pytest.mark.gpu
def test_an_empty_sum_gives_the_activated_bias(hopper):
    bias = torch.tensor([-20.0, 20], dtype=HALF, device="cuda", requires_grad=True)
    for k in 8, 0:
        result = pmpp.matmul(bias.new_zeros(3, k), bias.new_zeros(k, 2), bias, activation="gelu")
        assert result.tolist() == [[0, 20]] * 3
