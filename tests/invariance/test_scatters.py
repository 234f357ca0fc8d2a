"""Adding at repeated indices, as a lookup's gradient does, gives the same bits on every run."""

import pytest
import torch
from support import assert_same_bits
from support.compiler import device, run_and_get_code  # noqa: F401
from support.invariance import DEVICE
from support.triton_compile import Case, compile_launches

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


SCATTERS = {
    "index_add": lambda x, at, y: x.index_add(1, at[0, :, 0], y, alpha=0.3),
    "whole rows": lambda x, at, y: x.repeat(1, 1, 4).index_add_(1, at[0, :, 0], y.repeat(1, 1, 4)),
    "scatter_add": lambda x, at, y: x.scatter_add(1, at, y),
    "a sum": lambda x, at, y: x.scatter_reduce(1, at, y, "sum", include_self=False),
    "a mean in place": lambda x, at, y: x.clone().scatter_reduce_(1, at, y, "mean"),
}


@pytest.mark.filterwarnings("error:pmpp")
@pytest.mark.parametrize("name", SCATTERS)
def test_repeated_indices_add_up_alike_in_any_batch(device, name):  # noqa: F811
    x, y = torch.randn(9, 4, 8, device=device), torch.randn(9, 500, 8, device=device)
    at, scatter = torch.randint(3, (500, 8), device=device).expand(9, -1, -1), SCATTERS[name]
    with pmpp.batch_invariant():
        found = scatter(x, at, y)
        assert_same_bits(scatter(x[5:6], at[5:6].clone(), y[5:6]), found[5:6])
        assert_same_bits(torch.compile(scatter, fullgraph=True)(x, at, y), found)
    torch.testing.assert_close(found, scatter(x, at, y), rtol=1e-4, atol=1e-4)


def test_terms_of_any_size_and_kind():
    big, tiny, inf, nan = 3e38, 2.0**-149, torch.inf, torch.nan
    terms = [[big, big, -big], [tiny, 2 * tiny, 0], [inf, 1, -big], [inf, -inf, 0], [nan, 0, 1]]
    terms += [[-inf, -inf, 2], [0, 0, 0], [1, 2.0**-24, 2.0**-24], [-1, -2.5, 3.5]]
    source = torch.tensor(terms, device=DEVICE)
    x, index = torch.full_like(source[:, :1], -0.0).contiguous(), torch.zeros_like(source).long()
    found = torch.ops.pmpp._scatter_sum(x, index, source, dim=1, backend="triton")
    expected = [big, 3 * tiny, inf, nan, nan, -inf, -0.0, 1 + 2.0**-23, 0.0]
    assert_same_bits(found[:, 0], torch.tensor(expected))


def test_the_kernels_compile_with_their_assertion():
    x, index = torch.empty(4, 9, dtype=torch.bfloat16), torch.empty(4, 1).long().expand(4, 7)
    kernels = compile_launches("_scatter_sum", [Case((x, index, x[:, :7]), {"dim": 0})], (80,))
    assert [("__assertfail" in each.ptx) for each in kernels] == [False, True, True, False]
