"""Products in the mode: every way to write one, and attention that is written out as two."""

import pytest
import torch
from support import assert_same_bits
from support.invariance import device, invariant_device  # noqa: F401
from torch.nn import functional

import pmpp

ON_GPU = torch.cuda.is_available()
#: Triton's interpreter gets bf16 wrong.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU
WHERE = "cuda" if ON_GPU else "cpu"


def anchored(a, b):
    return torch.ops.pmpp._anchored_bmm(a, b, widen=True, backend="triton")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_of_the_anchored_product(dtype):
    for count, rows, terms, columns in ((2, 70, 150, 65), (3, 1, 1, 1), (1, 5, 0, 3)):
        a = torch.randn(count, rows, terms, device=WHERE).triu().to(dtype)
        b = torch.randn(count, columns, terms, device=WHERE).to(dtype).mT
        a[:, 3:4] = 0
        torch.testing.assert_close(
            anchored(a, b).double(), a.double() @ b.double(), rtol=0, atol=1e-4
        )


def test_a_nan_meets_the_zeros_before_a_row():
    a, b = torch.ones(1, 1, 99, device=WHERE).half(), torch.ones(1, 99, 2, device=WHERE).half()
    a[..., :70], b[0, 0, 0] = 0, torch.nan
    assert_same_bits(anchored(a, b), torch.tensor([[[torch.nan, 29]]]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zeros_around_a_row_change_no_bit(dtype):
    a, b = torch.rand(2, 80, 400, device="cuda"), torch.randn(2, 400, 64, device="cuda")
    a, b = a.triu().to(dtype), b.to(dtype)
    expected = anchored(a, b)
    for left, right in ((1, 0), (0, 5), (16, 16), (77, 300)):
        padded_b = functional.pad(b, (0, 0, left, right), value=1000.0)
        assert_same_bits(anchored(functional.pad(a, (left, right)), padded_b), expected)
    for row in (0, 9, 79):
        alone = anchored(a[1:, row : row + 1, row:], b[1:, row:].mT.contiguous().mT)
        assert_same_bits(alone, expected[1:, row : row + 1])


WAYS = {
    "matmul": lambda x, w, c: x @ w,
    "the last place": lambda x, w, c: x[:, -1:] @ w,
    "a vector": lambda x, w, c: x[:, 1:] @ w[:, 0],
    "the weight first": lambda x, w, c: w.T @ x.mT,
    "a batch of one weight": lambda x, w, c: x @ w[None],
    "linear": lambda x, w, c: functional.linear(x[:, -1:], w.T),
    "linear with a bias": lambda x, w, c: functional.linear(x[:, -1:], w.T, c),
    "einsum": lambda x, w, c: torch.einsum("bsk,kn->bsn", x, w),
    "einsum of two batches": lambda x, w, c: torch.einsum("bsk,btk->bst", x, x),
    "a dot for each row": lambda x, w, c: torch.einsum("bk,bk->b", x[:, 0], x[:, 1]),
    "addmm": lambda x, w, c: torch.addmm(c, x[:, 0], w, beta=0.5, alpha=3),
    "baddbmm": lambda x, w, c: torch.baddbmm(c, x, w.expand(len(x), -1, -1)),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_a_row_keeps_its_bits_with_and_without_gradients(invariant_device, way, dtype):  # noqa: F811
    terms = 3000 if ON_GPU else 30
    shapes = (9, 3, terms), (terms, 40), (40,)
    x, w, c = (torch.randn(shape, device=invariant_device, dtype=dtype) for shape in shapes)
    with pmpp.batch_invariant():
        together = WAYS[way](x, w, c)
        assert_same_bits(WAYS[way](x[4:5].clone(), w, c), together[4:5])
        with torch.inference_mode():
            assert_same_bits(WAYS[way](x, w, c), together)
        assert_same_bits(WAYS[way](x, w.requires_grad_(), c), together)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_score_does_not_follow_the_number_of_documents(dtype):
    queries, documents = (torch.randn(n, 2048, device="cuda", dtype=dtype) for n in (5, 1000))
    with pmpp.batch_invariant():
        scores = queries @ documents.T
        for count in 1, 2, 32, 100, 400:
            assert_same_bits(queries @ documents[:count].T, scores[:, :count])


@pytest.mark.gpu
@pytest.mark.parametrize("left", [0, 57])
def test_pooling_in_fp32_does_not_follow_the_padded_length(left):
    weights, hidden = torch.rand(3, 1, 200, device="cuda"), torch.randn(3, 200, 768, device="cuda")
    around = left, 57 - left
    with pmpp.batch_invariant():
        padded = functional.pad(weights, around) @ functional.pad(
            hidden, (0, 0, *around), value=2.0
        )
        assert_same_bits(padded, weights @ hidden)


@pytest.mark.parametrize("beta", [0, 1, 0.5])
def test_scales_round_once_also_when_compiled(invariant_device, beta):  # noqa: F811
    c, a, b = (torch.randn(8, 8, device=invariant_device).half() for _ in range(3))
    with pmpp.batch_invariant():
        found = torch.addmm(c, a, b, beta=beta, alpha=0.3)
        run = torch.compile(torch.addmm, backend="aot_eager", fullgraph=True)
        assert_same_bits(run(c, a, b, beta=beta, alpha=0.3), found)
    exact = torch.addmm(c.double(), a.double(), b.double(), beta=beta, alpha=0.3)
    torch.testing.assert_close(found.double(), exact, rtol=5e-4, atol=1e-6)
