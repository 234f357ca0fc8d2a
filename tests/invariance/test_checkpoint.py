"""A checkpointed region is recomputed in the mode that its forward ran in."""

import time

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE, device, invariant_device  # noqa: F401
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pmpp

pytestmark = [
    pytest.mark.usefixtures("invariant_device"),
    pytest.mark.parametrize("reentrant", [False, True]),
]


def _gradients(reentrant, forward, backward):
    """The modes that the regions ran in, and the gradients."""
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 64, device=DEVICE, requires_grad=True) for n in (24, 64))
    seen = []

    def region(x):
        seen.append(pmpp.is_batch_invariant_enabled())
        y = functional.linear(x, weight).view(1, 1, 24, 64) / 8
        return functional.scaled_dot_product_attention(y, y, y)[0, 0].softmax(-1) @ weight

    with pmpp.batch_invariant(forward):
        y = checkpoint(region, x, use_reentrant=reentrant)
        y = checkpoint(region, y, use_reentrant=reentrant)
    with pmpp.batch_invariant(backward):
        y.backward(torch.ones_like(y).cumsum(1))
        assert pmpp.is_batch_invariant_enabled() is backward
    return seen, x.grad, weight.grad


@pytest.mark.parametrize("forward", [False, True])
def test_backward_may_be_called_in_the_other_mode(reentrant, forward):
    seen, *found = _gradients(reentrant, forward, not forward)
    assert seen == [forward] * 4
    for pair in zip(found, _gradients(reentrant, forward, forward)[1:], strict=True):
        assert_same_bits(*pair)


def test_the_mode_ends_with_a_backward_pass_that_fails(reentrant):
    def region(x):
        if calls:
            raise KeyError
        calls.append(1)
        return x @ x

    calls, x = [], torch.ones(4, 4, device=DEVICE, requires_grad=True)
    with pmpp.batch_invariant():
        y = checkpoint(region, x, use_reentrant=reentrant)
    with pytest.raises(KeyError) as kept:
        y.sum().backward()
    assert kept.traceback and not pmpp.is_batch_invariant_enabled()


def test_the_mode_ends_if_the_pass_fails_after_the_region(reentrant):
    def fail(gradient):
        raise KeyError

    x = torch.ones(4, 4, device=DEVICE, requires_grad=True) * 2
    x.register_hook(fail)
    with pmpp.batch_invariant():
        y = checkpoint(lambda x: x @ x, x, use_reentrant=reentrant)
    with pytest.raises(KeyError) as kept:
        y.sum().backward()
    # A GPU's autograd thread lets go of the pass just after it has woken this one.
    deadline = time.monotonic() + 10
    while pmpp.is_batch_invariant_enabled() and time.monotonic() < deadline:
        time.sleep(0.001)
    assert kept.traceback and not pmpp.is_batch_invariant_enabled()
