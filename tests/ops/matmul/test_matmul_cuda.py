"""Every kernel and tiling of the CUDA matmul, forced alone, gives the same right bits."""

import functools

import pytest
import torch
from support import Guarded, assert_same_bits
from support.forced import planned_by
from support.matmul import BFLOAT, FLOAT, HALF, fp32_precision, normal, oracle, problem_of

import pmpp
from pmpp.catalog import OPS
from pmpp.core.card import card_of
from pmpp.gemm import select
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import products
from pmpp.gemm.sm80 import multistage
from pmpp.ops.matmul import activated

pytestmark = pytest.mark.gpu

TOLERANCE = {HALF: 4e-4, BFLOAT: 3e-3, FLOAT: 3e-7}


def tilings_for(problem, stores_aux=False):
    """The candidates of every family that accepts the problem."""
    card, found = card_of(torch.device("cuda", 0)), []
    product = next(products(problem))._replace(stores_aux=stores_aux)
    for family in dict.fromkeys(each for each, accepts in select.RULES if accepts(product, card)):
        arranged, _ = family.arrange(product, card, Scratch())
        found += family.candidates(arranged.representative(), card)
    return found


def each_result(a, b, *addends, offset=0, **options):
    """Yields each tiling with its result, after checking the guard bytes around that."""
    shape = (a.to("meta") @ b.to("meta")).shape
    guarded = Guarded(shape, a.dtype, "cuda", offset=offset)
    problem = problem_of(a, b, *addends, out=guarded.tensor, **options)
    for tiling in tilings_for(problem):
        forced = planned_by(OPS["matmul"], functools.partial(select.plan, tiling=tiling))
        out = forced(a, b, *addends, **options, backend="cuda", out=guarded.tensor.fill_(torch.nan))
        guarded.assert_intact()
        yield tiling, out


def operand(batch, rows, columns, dtype, layout):
    like = {"dtype": dtype, "device": "cuda"}
    if layout == "t":
        return normal(*batch, columns, rows, **like).mT
    if layout == "o":
        return normal(*batch, rows * columns + 3, **like)[..., 3:].unflatten(-1, (rows, columns))
    return normal(*batch, rows, columns, **like)


def error(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


# Layouts of a and b are n for row-major, t for transposed and o for an odd offset.
CASES = {
    **{
        f"ragged {layouts}": (HALF, layouts, (3,), 1096, 1224, 200, "", 0)
        for layouts in ("nn", "nt", "tn", "tt")
    },
    **{
        f"whole chunks {layouts}": (BFLOAT, layouts, (), 1152, 1280, 832, "", 0)
        for layouts in ("nn", "nt", "tn", "tt")
    },
    "a weight's gradient": (BFLOAT, "tn", (2,), 448, 1344, 1003, "bias", 0),
    "a weight's gradient in chunks": (HALF, "tn", (), 320, 192, 4352, "gelu", 0),
    "ragged M": (HALF, "nn", (2,), 1001, 1208, 840, "silu", 0),
    "few rows": (BFLOAT, "nt", (), 5, 520, 4096, "", 0),
    "packed": (BFLOAT, "nn", (), 2050, 2501, 333, "", 0),
    "one stage, two batch axes": (BFLOAT, "nn", (2, 2), 1100, 2408, 64, "bias residual", 0),
    "bias on the largest tiles": (HALF, "nn", (3,), 1501, 2402, 200, "bias gelu", 0),
    "general epilogue": (HALF, "tn", (), 701, 1303, 130, "bias gelu_tanh residual", 0),
    "shifted a": (HALF, "nn", (), 2048, 1024, 333, "bias gelu residual", 0),
    "shifted a in chunks": (BFLOAT, "nn", (), 3072, 760, 8301, "bias", 0),
    "chunks, two batch axes": (HALF, "tn", (2, 3), 136, 120, 2120, "bias silu residual", 0),
    "thin": (BFLOAT, "ot", (3,), 301, 21, 1111, "bias gelu", 1),
    "tiny": (HALF, "to", (5, 3), 3, 4, 1111, "bias relu residual", 1),
    "tiny, in groups of chunks": (BFLOAT, "on", (2,), 2, 2, 140001, "bias", 0),
    "tiny tiles": (HALF, "nn", (), 19, 11, 300001, "bias silu residual", 1),
    "unaligned and thin": (BFLOAT, "ot", (2,), 37, 13, 2101, "bias gelu residual", 1),
    "unaligned, few rows": (HALF, "nn", (), 3, 301, 1300, "bias", 0),
    "fp32, dots in groups of chunks": (FLOAT, "nn", (), 3, 4, 70001, "bias relu", 0),
    "fp32, skinny and copied": (FLOAT, "nn", (), 47, 1501, 4192, "bias", 0),
    "fp32, tiny": (FLOAT, "nt", (7,), 5, 8, 600, "residual", 0),
    "small K": (BFLOAT, "ot", (3,), 301, 43, 29, "bias gelu residual", 1),
    "small K in pairs": (HALF, "nt", (2, 2), 30, 150, 14, "", 0),
    "fp32, small K": (FLOAT, "nn", (), 555, 70, 10, "bias", 0),
    "fp32, few rows": (FLOAT, "nn", (2,), 5, 301, 2100, "bias relu", 1),
    "fp32, few rows, pairs": (FLOAT, "nt", (), 13, 1000, 1100, "", 0),
    "fp32, two rows": (FLOAT, "nt", (), 2, 523, 2052, "bias gelu", 0),
    "fp32, few rows along N": (FLOAT, "tn", (2, 3), 3, 76, 1221, "bias residual", 1),
    "fp32, few columns along M": (FLOAT, "tt", (), 300, 7, 9001, "bias", 0),
    "fp32, few sums": (FLOAT, "on", (), 61, 29, 777, "silu residual", 1),
    "fp32, few columns": (FLOAT, "no", (), 70, 11, 9001, "residual", 0),
    "fp32, skinny": (FLOAT, "nt", (), 3, 3100, 1096, "bias gelu", 0),
    "fp32, skinny in chunks": (FLOAT, "no", (2,), 700, 4, 9004, "bias", 1),
    "fp32, skinny and packed": (FLOAT, "nt", (), 7, 3100, 1096, "", 0),
    "fp32, skinny along N": (FLOAT, "on", (2,), 41, 9004, 131, "bias residual", 1),
    "fp32, low rank": (FLOAT, "nt", (), 333, 13, 9004, "", 0),
    "fp32, low rank along M": (FLOAT, "tn", (2, 2), 260, 20, 1111, "bias relu", 0),
    "fp32, wide": (FLOAT, "nn", (), 9, 300, 30, "bias", 0),
    "fp32, dots": (FLOAT, "nn", (11,), 2, 2, 1301, "", 0),
    "fp32, short": (FLOAT, "tn", (), 333, 100, 21, "", 0),
    "shifted by its offset": (BFLOAT, "ot", (), 1000, 2048, 136, "", 0),
    "skewed out": (BFLOAT, "nt", (), 2048, 1501, 136, "bias relu", 0),
    "skewed by its offset": (HALF, "nt", (), 1000, 2048, 64, "", 5),
    "shifted a and skewed out": (HALF, "on", (), 3072, 1203, 71, "", 1),
    "rows in unequal classes": (BFLOAT, "nn", (), 2301, 3001, 2803, "bias", 0),
    "fp32": (FLOAT, "nn", (2,), 1300, 2100, 300, "", 0),
    "fp32, fused": (FLOAT, "tt", (), 131, 77, 129, "bias silu residual", 1),
}


@pytest.mark.parametrize("case", CASES)
def test_every_tiling_gives_the_same_bits(case):
    dtype, layouts, batch, m, n, k, epilogue, offset = CASES[case]
    a, b = operand(batch, m, k, dtype, layouts[0]), operand(batch, k, n, dtype, layouts[1])
    a[..., 1, :], b[..., 1] = 0, -1
    words, draw = set(epilogue.split()), functools.partial(normal, dtype=dtype, device="cuda")
    addends = draw(n) if "bias" in words else None, draw(m, n) if "residual" in words else None
    activation = next(iter(words - {"bias", "residual"}), None)

    results = each_result(a, b, *addends, offset=offset, activation=activation)
    first = next(results)[1].clone()
    assert error(first, oracle(a, b, *addends, activation)) < TOLERANCE[dtype]
    for _, result in results:
        assert_same_bits(result, first)


@pytest.mark.parametrize(
    "case", ["ragged nt", "ragged M", "few rows", "packed", "shifted a and skewed out"]
)
def test_every_tiling_can_keep_the_activations_input(case):
    if card_of(torch.device("cuda", 0)).arch != 90:
        pytest.skip("only the Hopper kernel has a second output")
    dtype, layouts, batch, m, n, k, *_ = CASES[case]
    a, b = operand(batch, m, k, dtype, layouts[0]), operand(batch, k, n, dtype, layouts[1])
    sums = pmpp.matmul(a, b, backend="cuda")
    expected = pmpp.matmul(a[..., :0], b[..., :0, :], sums, activation="gelu", backend="cuda")
    for tiling in tilings_for(problem_of(a, b), stores_aux=True):
        if isinstance(tiling, multistage.Tiling):
            continue
        planner = functools.partial(select.plan, tiling=tiling, stores_aux=True)
        forced = planned_by(activated.OP, planner)
        pair = forced(a, b, None, activation="gelu", backend="cuda")
        for actual, right in zip(pair, (sums, expected), strict=True):
            assert_same_bits(actual, right)
            actual.fill_(torch.nan)  # The next tiling gets this memory.


@pytest.mark.parametrize("dtype", [BFLOAT, FLOAT], ids=str)
@pytest.mark.parametrize(("m", "n"), [(13, 13), (47, 47), (47, 29), (29, 47), (70, 70)])
def test_operands_that_share_memory_give_the_bits_of_copies(dtype, m, n):
    x = operand((2,), 5001, 71, dtype, "n")
    a, b = x[..., :m].mT, x[..., :n]
    expected = pmpp.matmul(a, x.clone()[..., :n], backend="cuda")
    assert error(expected, oracle(a, b)) < TOLERANCE[dtype]
    assert_same_bits(pmpp.matmul(a, b, backend="cuda"), expected)


def test_each_tiling_alone_leaves_no_gap():
    a, b = (torch.ones(shape, dtype=HALF, device="cuda") for shape in ((129, 65), (65, 257)))
    for tiling, result in each_result(a, b):
        assert result.eq(65).all(), tiling


def test_a_shifted_row_takes_nothing_from_its_neighbours():
    a = torch.ones(2048, 77, dtype=HALF, device="cuda")
    a[1::2] = torch.inf
    for _, result in each_result(a, a.new_ones(77, 1024)):
        assert result[::2].eq(77).all() and result[1::2].eq(torch.inf).all()


@pytest.mark.parametrize("layout", "nto")
def test_fp32_keeps_an_infinity_to_its_own_sums(layout):
    a, b = operand((), 3, 400, FLOAT, "n"), operand((), 400, 20, FLOAT, layout)
    a.fill_(1)[1, 70], b.fill_(2)[130, 9] = torch.inf, -torch.inf
    expected = torch.full((3, 20), 800.0, device="cuda")
    expected[1], expected[:, 9] = torch.inf, -torch.inf
    expected[1, 9] = torch.nan
    for _, result in each_result(a, b):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
@pytest.mark.parametrize("k", [65, 70, 71])
def test_a_packed_row_takes_nothing_from_the_gap_after_it(dtype, k):
    a, b = (torch.full((rows, 75), torch.nan, dtype=dtype, device="cuda") for rows in (150, 137))
    a, b = a[:, 1 : k + 1].fill_(1), b[:, 2 : k + 2].fill_(3)
    for tiling, result in each_result(a, b.T):
        assert result.eq(3 * k).all(), tiling


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_every_split_of_k_is_right(dtype):
    a, b = operand((2,), 99, 9000, dtype, "n"), operand((2,), 9000, 77, dtype, "n")
    bias = normal(77, dtype=dtype, device="cuda")
    exact, splits = oracle(a, b, bias, activation="relu"), set()
    options = {"activation": "relu", "batch_invariant": False}
    for tiling, result in each_result(a, b, bias, **options):
        assert error(result, exact) < TOLERANCE[dtype], tiling
        splits.add(tiling.splits)
    assert max(splits) > 1


def test_a_low_rank_gradient_is_right_at_every_split():
    a, b = operand((), 16, 2100, FLOAT, "t"), operand((), 2100, 1100, FLOAT, "n")
    for tiling, result in each_result(a, b, batch_invariant=False):
        assert error(result, oracle(a, b)) < TOLERANCE[FLOAT], tiling


def test_every_tf32_tiling_gives_the_same_bits():
    a, b = operand((), 1100, 300, FLOAT, "n"), operand((), 300, 2100, FLOAT, "n")
    with fp32_precision("tf32"):
        results = [
            result.clone()
            for tiling, result in each_result(a, b)
            if not isinstance(tiling, multistage.Tiling)
        ]
    if not results:
        pytest.skip("only the Hopper kernel uses TF32")
    assert 1e-5 < error(results[0], oracle(a, b)) < 5e-4
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_a_chain_of_products_sees_each_earlier_result():
    """Each launch starts, and prefetches, while the one that writes its operand still runs."""
    x, y = torch.zeros(2, 512, 512, dtype=HALF, device="cuda")
    eye, one = torch.eye(512, dtype=HALF, device="cuda"), x.new_ones(512)
    torch.cuda._sleep(20_000_000)  # Lets the launches queue up back to back.
    for _ in range(100):
        pmpp.matmul(x, eye, one, backend="cuda", out=y)
        pmpp.matmul(eye, y, one, backend="cuda", out=x)
    assert x.eq(200).all()
