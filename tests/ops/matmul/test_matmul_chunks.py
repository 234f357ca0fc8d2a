"""Long sums: their order, their accuracy and their scratch."""

import functools
import random

import pytest
import torch
from support import assert_same_bits
from support.matmul import BFLOAT, DTYPES, FLOAT, HALF, fp32_precision, normal, problem_of

import pmpp
from pmpp.core.card import H100
from pmpp.gemm.select import plan

each_backend = pytest.mark.parametrize("backend", ["cuda", "triton"])


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def tree(parts):
    """Adds fp32 tensors in the documented order."""
    while len(parts) > 1:
        groups = [parts[i : i + 32] for i in range(0, len(parts), 32)]
        parts = [functools.reduce(torch.add, group, 0.0) for group in groups]
    return parts[0]


@pytest.mark.parametrize(
    ("n", "terms", "in_fp32"),
    [
        (1, 2048, 2048),
        (384, 2048, 2048),
        (385, 4096, 2048),
        (768, 4096, 2048),
        (769, 131072, 65536),
    ],
)
def test_a_chunk_depends_on_n_and_the_dtype(n, terms, in_fp32):
    for m, k in (1, 7), (5000, 1 << 20):
        assert problem_of(meta(m, k), meta(k, n)).chunk == terms
        assert problem_of(meta(m, k, dtype=FLOAT), meta(k, n, dtype=FLOAT)).chunk == in_fp32


@pytest.mark.parametrize("chunks", [3, 35])
@pytest.mark.parametrize("m", [2, 40])
def test_chunks_are_added_as_a_tree(target, m, chunks):
    """One term in each chunk, so that only the order of the chunks can round."""
    if target.backend == "torch":
        pytest.skip("the order of the sum is torch's")
    k = 2048 * chunks - 5
    terms = normal(m, chunks, dtype=FLOAT, device=target.device)
    terms = (terms * 2.0 ** torch.randint_like(terms, -12, 12)).to(HALF)
    a = terms.new_zeros(m, k)
    a[:, 7::2048] = terms
    result = pmpp.matmul(a, a.new_ones(k, 1), out_dtype=FLOAT, backend=target.backend)
    assert_same_bits(result[:, 0], tree(terms.float().unbind(1)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 5000 * 2048), (5, 3, 40000), (20000, 24, 17000), (300, 520, 9001)]
)
def test_back_ends_add_the_same_chunks_at_any_m(m, n, k):
    a, b = normal(m, k, dtype=BFLOAT, device="cuda"), normal(k, n, dtype=BFLOAT, device="cuda")
    product = functools.partial(pmpp.matmul, out_dtype=FLOAT)
    whole = product(a, b, backend="cuda")
    torch.testing.assert_close(whole[:9].double(), a[:9].double() @ b.double(), rtol=1e-3, atol=0.1)
    assert_same_bits(product(a, b, backend="triton"), whole)
    for backend in "cuda", "triton":
        assert_same_bits(product(a[-1:], b, backend=backend), whole[-1:])
        assert_same_bits(product(a, b, backend=backend, out=whole.new_empty(n, m).T), whole)


@pytest.mark.gpu
@each_backend
@pytest.mark.parametrize("batch_invariant", [True, False])
@pytest.mark.parametrize("form", ["bfloat16", "float32", "tf32"])
@pytest.mark.parametrize(
    ("m", "n", "k", "limit"),
    [(1, 1, 1 << 24, 1e-4), (200, 256, 1 << 17, 1e-4), (8, 776, 1 << 19, 1e-3)],
)
def test_a_positive_sum_does_not_drift(backend, batch_invariant, form, m, n, k, limit):
    like = {"dtype": BFLOAT if form == "bfloat16" else FLOAT, "device": "cuda"}
    a, b = torch.rand(m, k, **like), torch.rand(n, k, **like).T
    options = {"out_dtype": FLOAT, "batch_invariant": batch_invariant, "backend": backend}
    with fp32_precision("tf32" if form == "tf32" else "ieee"):
        result = pmpp.matmul(a, b, **options)[:, :8]
    assert (result / (a.double() @ b[:, :8].double()) - 1).abs().max() < limit


@pytest.mark.gpu
@each_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("m", "n"), [(2, 2), (40, 72)])
def test_trailing_zeros_change_nothing(backend, dtype, m, n):
    like = {"dtype": dtype, "device": "cuda"}
    for k in 3, 40, 200, 1300:
        a, b = torch.zeros(m, 70000, **like), torch.zeros(70000, n, **like)
        a[:, :k], b[:k] = normal(m, k, **like), normal(k, n, **like)
        a[0, :k], b[:k, 0] = torch.finfo(dtype).tiny, -torch.finfo(dtype).tiny
        ends = [k, k + 1, k + 104, 2048, 70000]
        if (backend, dtype) == ("triton", FLOAT) and k <= 128:  # A longer sum has other arithmetic.
            ends = [k, k + 1, 128]
        results = [pmpp.matmul(a[:, :e], b[:e], out_dtype=FLOAT, backend=backend) for e in ends]
        for result in results[1:]:
            assert_same_bits(result, results[0])


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_partial_sums_take_less_memory_than_the_operands(batch_invariant):
    rng = random.Random(0)
    for _ in range(100):
        m, n = (8 * int(2 ** rng.uniform(0, 10)) for _ in range(2))
        k = 8 * int(2 ** rng.uniform(6, 15))
        left, right = rng.choice([((), ()), ((3,), (3,)), ((9, 1), (7,))])
        a, b = meta(*left, m, k), meta(*right, n, k).mT
        problem = problem_of(a, b, batch_invariant=batch_invariant)
        assert plan(problem, H100).scratch <= a.nbytes + b.nbytes


@pytest.mark.parametrize(
    ("m", "n", "k"), [(128, 128, 128), (512, 512, 512), (1024, 1536, 1024), (4096, 5120, 4096)]
)
def test_kernelbots_shapes_are_one_chunk(m, n, k):
    assert problem_of(meta(m, k), meta(k, n)).chunk >= k
