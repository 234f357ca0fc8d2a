"""A plain call on the CPU skips the dispatcher, unless something there would act on it."""

import operator

import pytest
import torch
from support import HAS_JIT
from support.invariance import pmpp_calls
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import pmpp
from pmpp.core.direct import run_directly

X = torch.arange(9.0).reshape(3, 3)


@pytest.fixture(params=["vadd", "matmul"])
def name(request):
    getattr(pmpp, request.param)(X, X)  # The first call finds out what "auto" means.
    return request.param


def test_a_plain_call_is_run_directly(name):
    expected = {"vadd": operator.add, "matmul": operator.matmul}[name](X, X.T)
    assert torch.equal(run_directly(name, X, X.T), expected)


@pytest.mark.parametrize(
    "other", [X.clone().requires_grad_(), X.to_sparse(), X.to("meta"), X.numpy(), X[:2, :2]]
)
def test_other_operands_are_left_to_the_op(name, other):
    assert run_directly(name, X, other) is None


def test_autocast_and_transforms_are_left_to_the_op(name):
    with torch.autocast("cpu"):
        assert run_directly(name, X, X) is None
    seen = []
    torch.vmap(lambda x: seen.append(run_directly(name, x, x)) or x)(X[None])
    assert seen == [None]


def test_a_tangent_is_carried_through(name):
    with forward_ad.dual_level():
        result = getattr(pmpp, name)(forward_ad.make_dual(X, X.T), X)
        tangent = forward_ad.unpack_dual(result).tangent
    assert torch.equal(tangent, {"vadd": X.T, "matmul": X.T @ X}[name])


def test_a_batch_in_forward_mode_is_left_to_the_op(name):
    def derivative(op):
        return torch.func.jvp(torch.vmap(lambda x: op(x, x)), (X[None],), (X.T[None],))[1]

    peer = {"vadd": operator.add, "matmul": operator.matmul}[name]
    assert torch.equal(derivative(getattr(pmpp, name)), derivative(peer))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_modes_and_profilers_see_the_op(name):
    def call(x):
        return getattr(pmpp, name)(x, x)

    class Names(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen = []
    with Names():
        call(X)
    assert f"pmpp.{name}.default" in seen
    assert f"pmpp.{name}.default" in make_fx(call)(X).code
    if HAS_JIT:
        assert f"pmpp::{name}" in str(torch.jit.trace(call, X).graph)
    assert pmpp_calls(lambda: call(X)) == [f"pmpp::{name}"]
