"""Ops unlike the shipped ones: several results, no options, one back end, few rules or none."""

import pytest
import torch
from torch.autograd import forward_ad

import pmpp
from pmpp.core import backends
from pmpp.core.errors import Unsupported
from pmpp.core.op import Op, Result
from pmpp.core.rules import Rules
from pmpp.core.sizes import contiguous_strides
from pmpp.core.triton import Triton
from pmpp.registration.library import register

P = torch.ops.pmpp
prepared = []


def like(x, shape):
    return Result(tuple(shape), contiguous_strides(shape), x.dtype, x.device)


def affine(x, *, scale, shift):
    return x * scale + shift, x.sum(-1)


def prepare_affine(length, card):
    if length > 8:
        raise Unsupported("a row holds at most 8 values")
    prepared.append(length)

    def launch(out, x, **options):
        for target, value in zip(out, affine(x, **options), strict=True):
            target.copy_(value)

    return launch


def affine_backward(ctx, grad, total):
    terms = [] if grad is None else [grad * ctx.scale]
    terms += [] if total is None else [total.unsqueeze(-1).expand(ctx.shape)]
    return (sum(terms),)


AFFINE = Op(
    name="_test_affine",
    tensors="Tensor x",
    options="float scale=1.0, float shift=0.0",
    results=2,
    check=lambda x, **options: (like(x, x.shape), like(x, x.shape[:-1])),
    formula=affine,
    describe=lambda out, x, **options: x.shape[-1],
    triton=lambda: Triton(prepare_affine),
    rules=Rules(
        save=lambda ctx, call, _: vars(ctx).update(call.options, shape=call.tensors["x"].shape),
        backward=affine_backward,
        autocast=lambda name, dtype: True,
    ),
)
register(AFFINE)
register(Op("_test_bare", "Tensor x", lambda x: like(x, x.shape), torch.sin, lambda out, x: ()))


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def test_a_private_op_has_one_overload():
    assert P._test_affine.overloads() == P._test_bare.overloads() == ["default"]
    assert torch.equal(P._test_bare(torch.ones(2)), torch.ones(2).sin())


def test_floats_share_a_launch(triton):
    prepared.clear()
    for scale, shift in (2.0, 1.0), (3.0, 0.5):
        y, total = P._test_affine(torch.ones(2, 3), scale=scale, shift=shift, backend="triton")
        assert y.tolist() == [[scale + shift] * 3] * 2 and total.tolist() == [3, 3]
    assert prepared == [3]


def test_a_named_back_end_says_why_it_cannot_run(triton):
    with pytest.raises(NotImplementedError, match=r"triton back end cannot .* at most 8 values"):
        P._test_affine(torch.ones(9), backend="triton")
    with pytest.raises(ValueError, match="no such back end"):
        P._test_affine(torch.ones(3), backend="cuda")


def test_auto_tries_the_other_back_end(monkeypatch):
    monkeypatch.setattr(backends, "_why_unavailable", lambda backend, kernels: None)
    both, gpu = pmpp.catalog.OPS["matmul"], torch.device("cuda", 0)
    refusals = {"cuda": "too odd"}

    def prepare(name):
        if name in refusals:
            raise Unsupported(refusals[name])
        return name

    assert backends.first_that_serves(both, "auto", "cuda", gpu, prepare) == "triton"
    with pytest.raises(NotImplementedError, match=r"too odd$"):
        backends.first_that_serves(both, "cuda", "cuda", gpu, prepare)
    refusals["triton"] = "too long"
    with pytest.raises(NotImplementedError, match=r"too odd.*too long"):
        backends.first_that_serves(both, "auto", "cuda", gpu, prepare)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_several_results_compile_and_differentiate(backend):
    def function(x):
        return P._test_affine(x, scale=2.0, backend=backend)

    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert torch.autograd.gradcheck(function, x)
    y, total = compiled(x)
    assert torch.autograd.grad(y.sum() + total.sum(), x)[0].eq(3).all()
    with torch.autocast("cpu"):
        assert function(x.float())[1].dtype == torch.bfloat16


def test_a_missing_rule_raises():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="_test_bare has no gradient"):
        P._test_bare(x).sum().backward()
    with pytest.raises(NotImplementedError, match="_test_bare has no gradient"):
        torch.func.grad(lambda x: P._test_bare(x).sum())(x)
    for op in P._test_bare, P._test_affine:
        with pytest.raises(NotImplementedError, match="does not support vmap"):
            torch.vmap(op)(x)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            op(forward_ad.make_dual(x, x))
