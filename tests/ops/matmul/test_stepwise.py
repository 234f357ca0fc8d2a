"""The stepwise activations have the bits of torch's separate ops, for every 16-bit value."""

import functools
import itertools

import pytest
import torch
from support import assert_same_bits
from support.forced import planned_by
from support.matmul import BFLOAT, FLOAT, HALF, normal

import pmpp
from pmpp.core.card import card_of
from pmpp.core.plan import Plan
from pmpp.gemm import select
from pmpp.gemm.grouped import product_of
from pmpp.gemm.packing import Scratch
from pmpp.gemm.sm80 import grouped, multistage, small_k, small_mn
from pmpp.gemm.sm90 import swap_ab
from pmpp.gemm.sm90.general.tiling import TILINGS
from pmpp.ops.gated import op as gated
from pmpp.ops.matmul import activated
from pmpp.ops.matmul import op as matmul
from pmpp.ops.matmul.activations import ACTIVATIONS, STEPWISE

ROWS, DEPTH = 40, 32
both_dtypes = pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)


def separately(name, sums):
    return ACTIVATIONS[STEPWISE[name]](sums) if STEPWISE[name] else sums


def every_value(dtype):
    """Operands whose product has all 16-bit values in row 0, and multiples of them below."""
    a, b = (torch.zeros(rows, DEPTH, dtype=dtype, device="cuda") for rows in (ROWS, 1 << 16))
    a[:, 0] = normal(ROWS, dtype=dtype, device="cuda")
    a[0, 0], a[1, 0] = 1, 2**-10  # Sums in row 1 underflow, which gives -0 too.
    b[:, 0] = torch.arange(1 << 16, device="cuda").to(torch.int16).view(dtype)
    assert_same_bits(pmpp.matmul(a, b.T)[0], b[:, 0] + 0)
    return a, b.T


def skip_unless_hopper():
    if card_of(torch.device("cuda", 0)).arch != 90:
        pytest.skip("needs a Hopper card")


def check_matmul(function, a, b, backend):
    bias = normal(b.shape[-1], dtype=a.dtype, device=a.device)
    residual = normal(len(a), b.shape[-1], dtype=a.dtype, device=a.device)
    for name, addend in itertools.product(STEPWISE, (None, bias)):
        run = functools.partial(function, a, b, addend, activation=name, backend=backend)
        expected = separately(name, pmpp.matmul(a, b, addend, backend=backend))
        assert_same_bits(run(), expected)
        assert_same_bits(run(out_dtype=FLOAT), expected.float())
        assert_same_bits(run(residual), expected + residual)


def check_gated(function, with_sums, a, gate, backend):
    up = normal(*gate.mT.shape, dtype=a.dtype, device=a.device).mT
    sums = [pmpp.matmul(a, each, backend=backend) for each in (gate, up)]
    for name in STEPWISE:
        expected = separately(name, sums[0]) * sums[1]
        assert_same_bits(function(a, gate, up, activation=name, backend=backend), expected)
        found = with_sums(a, gate, up, activation=name, backend=backend)
        for pair in zip(found, (expected, *sums), strict=True):
            assert_same_bits(*pair)


def check_activated(function, a, b, backend):
    expected = pmpp.matmul(a, b, backend=backend)
    for name in STEPWISE:
        sums, result = function(a, b, None, activation=name, backend=backend)
        assert_same_bits(sums, expected)
        assert_same_bits(result, separately(name, expected))


#: One tiling for each variant of sm90_general.
GENERAL = [*{(each.rows, each.width): each for each in TILINGS["float16"][::-1]}.values()]
PORTABLE = [small_mn.Tiling(), small_k.Tiling(32, 8), small_k.Tiling(32, 32)]
PORTABLE += [multistage.Tiling(64), multistage.Tiling(128)]
ONE_ATOM = [swap_ab.Tiling(ROWS), swap_ab.Tiling(24, consumers=2, ping_pong=True)]
TWO_ATOMS = [swap_ab.Tiling(ROWS, atoms=2, consumers=2)]


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("tiling", [*PORTABLE, *GENERAL, *ONE_ATOM, *TWO_ATOMS], ids=str)
def test_every_family_has_torchs_bits_for_every_value(tiling, dtype):
    if not any(tiling is each for each in PORTABLE):
        skip_unless_hopper()

    def planner(problem, card, **options):
        lacks_code = problem.residual and any(tiling is each for each in TWO_ATOMS)
        return select.plan(problem, card, None if lacks_code else tiling, **options)

    a, b = every_value(dtype)
    check_matmul(planned_by(matmul.OP, planner), a, b, "cuda")
    if any(tiling is each for each in GENERAL):
        keeping = planned_by(activated.OP, functools.partial(planner, stores_aux=True))
        check_activated(keeping, a, b, "cuda")


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("tiling", [64, 128, *TWO_ATOMS, swap_ab.Tiling(24, atoms=2)], ids=str)
def test_every_gated_kernel_has_torchs_bits_for_every_value(tiling, dtype):
    if not isinstance(tiling, int):
        skip_unless_hopper()

    def planner(problem, card):
        if isinstance(tiling, int):  # Only the small tile can keep the sums.
            return grouped.plan(problem, card, 64 if problem.stores_aux else tiling)
        return Plan(swap_ab.FAMILY.steps(product_of(problem), tiling, card, Scratch()))

    functions = (planned_by(op, planner) for op in (gated.OP, gated.WITH_SUMS))
    check_gated(*functions, *every_value(dtype), "cuda")


@pytest.mark.gpu
@both_dtypes
def test_the_split_k_reduction_has_torchs_bits_for_every_value(dtype):
    """With K = 0 it runs alone, and the values come from the bias."""
    a, b = every_value(dtype)
    for name in STEPWISE:
        found = pmpp.matmul(a[:1, :0], b[:0], b[0], activation=name, backend="cuda")
        assert_same_bits(found[0], separately(name, b[0] + 0))


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("sizes", [(3, 24, 5000), (700, 136, 4200), (2100, 3080, 264)], ids=str)
def test_the_planners_choices_have_torchs_bits(sizes, dtype):
    skip_unless_hopper()
    m, n, k = sizes
    a, b = normal(m, k, dtype=dtype, device="cuda"), normal(n, k, dtype=dtype, device="cuda").T / 16
    check_matmul(pmpp.matmul, a, b, "cuda")
    check_gated(pmpp.gated_matmul, torch.ops.pmpp._gated_matmul_with_sums, a, b, "cuda")
    check_activated(torch.ops.pmpp._matmul_activated, a, b, "cuda")


def test_the_triton_back_end_has_torchs_bits(target):
    if target.backend != "triton":
        pytest.skip("for the Triton back end")
    if target.interpreted:
        a, b = (normal(*shape, dtype=HALF, device="cpu") for shape in ((5, 16), (16, 24)))
    else:
        a, b = every_value(BFLOAT)
    check_matmul(pmpp.matmul, a, b, "triton")
    check_gated(pmpp.gated_matmul, torch.ops.pmpp._gated_matmul_with_sums, a, b, "triton")
    check_activated(torch.ops.pmpp._matmul_activated, a, b, "triton")


def test_fp32_and_grouped_products_refuse_them():
    a, b, offsets = torch.ones(4, 8), torch.ones(1, 8, 8), torch.tensor([4], dtype=torch.int32)
    calls = [(pmpp.matmul, a, b[0]), (pmpp.gated_matmul, a, b[0], b[0])]
    a, b = a.half(), b.half()
    calls += [(pmpp.grouped_matmul, a, b, offsets), (pmpp.gated_matmul, a, b, b, offsets)]
    for function, *tensors in calls:
        with pytest.raises(ValueError, match="only for dense products in fp16 or bf16"):
            function(*tensors, activation="_silu")
