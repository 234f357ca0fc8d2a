"""Ops along the last axis, for which torch chooses a kernel by the alignment or the batch."""

import pytest
import torch
from support import assert_same_bits
from support.compiler import device  # noqa: F401
from torch.nn import functional

import pmpp


@pytest.mark.parametrize("norm", [functional.layer_norm, functional.rms_norm])
def test_a_misaligned_row_is_normalized_as_in_its_batch(device, norm):  # noqa: F811
    x = torch.randn(8, 769, device=device)

    def alone(x):
        return [norm(x[row : row + 1, 1:], [768]) for row in range(len(x))]

    with pmpp.batch_invariant():
        together = norm(x[:, 1:], [768])
        assert_same_bits(torch.cat(alone(x)), together)
        if device == "cuda":
            assert_same_bits(torch.cat(torch.compile(alone, fullgraph=True)(x)), together)
    torch.testing.assert_close(together, norm(x[:, 1:], [768]))


@pytest.mark.parametrize("k", [2, 16, 64])
def test_topk_breaks_ties_alike_in_any_batch(device, k):  # noqa: F811
    x = torch.randint(20, (300, 1024), device=device).float()
    with pmpp.batch_invariant():
        values, indices = x.topk(k)
        assert_same_bits(x[7:8].topk(k).indices, indices[7:8])
    assert_same_bits(values, x.topk(k).values)
    assert_same_bits(x.gather(1, indices), values)
