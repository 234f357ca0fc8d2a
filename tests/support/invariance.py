"""What the tests of the invariance mode share."""

import pytest
import torch

from pmpp.invariance import install, warning
from pmpp.ops.convolution import op as convolution
from pmpp.ops.matmul import op as matmul
from pmpp.ops.padding_invariant_bmm import op as padding_invariant_bmm
from pmpp.ops.recurrence import linear_attention
from pmpp.ops.reduce.formula import tree_sum
from support import recurrence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def take_over_device(monkeypatch):
    monkeypatch.setattr(install, "DEVICE_TYPE", DEVICE)


@pytest.fixture
def device(monkeypatch):
    """The device that the mode takes over: the GPU, or without one the CPU."""
    take_over_device(monkeypatch)
    monkeypatch.setattr(warning, "WARNED", set())
    return DEVICE


def _folded_product(a, b):
    if b.dim() == 1:
        return _folded_product(a, b[:, None]).squeeze(-1)
    rows = a.reshape(-1, 1, a.shape[-1]) if b.dim() == 2 else a.unsqueeze(-2)
    sums = tree_sum(rows.float() * b.mT.float().unsqueeze(-3))
    return sums.reshape(*a.shape[:-1], b.shape[-1])


def _matmul(a, b, bias, residual, *, activation, out_dtype, batch_invariant):
    result = _folded_product(a, b)
    for addend in (bias, residual):
        result = result if addend is None else result + addend
    return result.to(out_dtype or a.dtype)


def _anchored(a, b, *, widen):
    return _folded_product(a, b).to(torch.float32 if widen else a.dtype)


def exact_convolution(*tensors, **options):
    return torch.convolution(*(t if t is None else t.double() for t in tensors), **options)


@pytest.fixture
def invariant_device(device, monkeypatch):
    """Like `device`. On the CPU, slow invariant formulas stand in for pmpp's GPU kernels.

    That leaves the routes under test: whatever slips past them runs on torch, and changes bits.
    """
    stand_ins = [
        (matmul.OP, _matmul),
        (padding_invariant_bmm.OP, _anchored),
        (convolution.OP, exact_convolution),
        (linear_attention.OP, recurrence.stepwise),
    ]
    for op, formula in stand_ins if device == "cpu" else ():
        monkeypatch.setitem(vars(op), "formula", formula)
    return device


def pmpp_calls(function):
    """The names of pmpp's ops that `function()` calls, in order."""
    with torch.autograd.profiler.profile() as profile:
        function()
    return [event.name for event in profile.function_events if event.name.startswith("pmpp::")]
