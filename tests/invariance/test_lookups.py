"""Many lookups in a small table have the right gradient, and the same on every run."""

import pytest
import torch
from support import assert_same_bits
from support.compiler import device, run_and_get_code  # noqa: F401

import pmpp


def look_up(table, indices):
    rows = torch.nn.functional.embedding(indices, table, padding_idx=1) + table[indices]
    gathered = table.t().gather(-1, indices.expand(table.shape[1], -1))
    return rows + (gathered + table.t().index_select(1, indices)).t()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients(device, is_compiled):  # noqa: F811
    table = torch.randn(3, 8, device=device, requires_grad=True)
    count = 8192 if device == "cuda" else 100
    indices, grad = torch.randint(3, (count,), device=device), torch.randn(count, 8, device=device)
    run = torch.compile(look_up, fullgraph=True) if is_compiled else look_up

    def gradient():
        return torch.autograd.grad(run(table, indices), table, grad)[0]

    with pmpp.batch_invariant():
        found, codes = run_and_get_code(gradient) if is_compiled else (gradient(), [])
        for _ in range(3):
            assert_same_bits(gradient(), found)
    assert not any("atomic_add(" in code or "scatter_reduce_" in code for code in codes)
    expected = torch.stack([grad[indices == row].sum(0) * (4, 3, 4)[row] for row in range(3)])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-2)
