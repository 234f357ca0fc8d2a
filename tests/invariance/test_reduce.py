"""The reductions' op: right values, and bits that follow neither batch, padding nor layout."""

import itertools
from functools import partial

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE, take_over_device
from support.reduce import ORACLES, PARAMETERS

import pmpp
from pmpp.bench.machine import Machine
from pmpp.core.card import H100
from pmpp.csrc.variants import REDUCE_LOADS, VARIANTS
from pmpp.ops.reduce import cuda
from pmpp.ops.reduce.op import OP
from pmpp.problems.reduce import ELEMENTWISE, KINDS, describe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
#: With the axis to reduce. The last four are split among CTAs on a GPU.
SHAPES = [
    *(((5, n), 1) for n in (2, 31, 32, 100, 897, 4096, 50257)),
    ((3000, 130), 1),
    ((700, 45), 0),
    ((3, 70, 5), 1),
    ((3, 500, 8), 0),
    ((5000, 16), 0),
    ((2, 300_001), 1),
    ((100_003, 3), 0),
    ((2, 9001, 40), 1),
]
#: The kinds whose formula has the kernels' bits on any device.
EXACT = ["sum", "nansum", "mean", "mean_square", "var", "norm1"]


def reduce(x, kind, dim=-1, axes=1):
    """In fp32, where a changed order shows."""
    return torch.ops.pmpp._reduce(
        x, kind=kind, dim=dim % x.dim(), axes=axes, widen=True, parameter=PARAMETERS.get(kind, 0.0)
    )


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.int32), second.contiguous().view(torch.int32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_values(device, kind):
    for index, (shape, dim) in enumerate(SHAPES):
        for dtype in DTYPES if device == "cuda" else [DTYPES[index % 3]]:
            x = (torch.randn(shape, device=device) + 0.5).to(dtype)
            expected = ORACLES[kind](x.double(), dim)
            slack = 2e-6 if kind != "softmax" else 0.0
            torch.testing.assert_close(
                reduce(x, kind, dim).double(), expected, rtol=3e-6, atol=slack * 4
            )
            narrow = torch.ops.pmpp._reduce(
                x, kind=kind, dim=dim, parameter=PARAMETERS.get(kind, 0.0)
            )
            assert torch.equal(narrow, reduce(x, kind, dim).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["var", "std"])
def test_a_large_mean_leaves_no_error_in_a_variance(device, kind):
    for shape, dim in [((300_001,), 0), *SHAPES]:
        # Each row has a level of its own, so the first element of another row would not do.
        levels = 1e6 * (1 + torch.rand(shape, device=device).narrow(dim, 0, 1))
        assert not reduce(levels.expand(shape).contiguous(), kind, dim).any(), shape
        x = levels + torch.randn(shape, device=device)
        expected = ORACLES[kind](x.double(), dim)
        torch.testing.assert_close(reduce(x, kind, dim).double(), expected, rtol=3e-6, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", EXACT)
def test_the_kernel_sums_in_the_order_of_the_formula(kind):
    for shape, dim in SHAPES:
        for dtype in DTYPES:
            x = torch.randn(shape).to(dtype)
            assert same_bits(reduce(x.cuda(), kind, dim).cpu(), reduce(x, kind, dim)), shape


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_keeps_its_bits_in_any_batch_and_layout(device, kind):
    # The CPU's own `exp` and `pow` round differently in a vector's tail.
    if device == "cpu" and KINDS[kind].term in ("exp", "power"):
        pytest.skip("torch's elementwise ops are invariant on a GPU only")
    sizes = [(300, 7), (2000, 96), (200, 2049)] + [(140, 300_001)] * (device == "cuda")
    for dtype in DTYPES:
        for rows, length in sizes:
            x = torch.randn(rows, length, device=device).to(dtype)
            whole = reduce(x, kind)
            assert same_bits(reduce(x[3:4].clone(), kind), whole[3:4])
            assert same_bits(reduce(x[1:6], kind), whole[1:6])
            assert same_bits(reduce(x.T.contiguous(), kind, 0).t(), whole)
            assert same_bits(reduce(x[:9].repeat_interleave(2, 1)[:, ::2], kind), whole[:9])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["sum", "norm1", "norm2", "logsumexp", *ELEMENTWISE])
def test_padding_on_either_side_changes_no_bit(device, kind):
    fill = -torch.inf if KINDS[kind].term == "exp" else 0.0
    if device == "cpu" and fill:
        pytest.skip("torch's elementwise ops are invariant on a GPU only")
    for dtype in DTYPES:
        for length in (5, 64, 1000, 9001):
            x = torch.randn(4, length, device=device).to(dtype)
            plain = reduce(x, kind)
            for left, right in ((1, 0), (0, 3), (37, 300), (4099, 1), (270_001, 5)):
                padded = reduce(torch.nn.functional.pad(x, (left, right), value=fill), kind)
                inner = padded[:, left : left + length] if kind in ELEMENTWISE else padded
                assert same_bits(inner, plain), (dtype, length, left, right)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ELEMENTWISE])
def test_several_axes_have_the_formulas_order_in_every_layout(device, kind):
    shapes = [(3, 7, 5), (40, 3, 64), (2, 5, 6, 33)]
    for shape in shapes + [(2, 3, 70_001), (1, 700, 301)] * (device == "cuda"):
        x, axes = (torch.randn(shape) + 0.5).bfloat16(), len(shape) - 1
        first = reduce(x.to(device), kind, 1, axes).cpu()
        expected = ORACLES[kind](x.flatten(1).double(), 1)
        torch.testing.assert_close(first.double(), expected, rtol=3e-6, atol=0)
        assert kind not in EXACT or same_bits(first, reduce(x, kind, 1, axes))
        for order in itertools.permutations(range(x.dim())) if device == "cuda" else ():
            stored = torch.empty_permuted(shape, order, dtype=x.dtype, device=device).copy_(x)
            assert same_bits(reduce(stored, kind, 1, axes).cpu(), first), (shape, order)


@pytest.mark.parametrize("dims", [(1, 2), (0, 2), None])
def test_zeros_around_any_axis_leave_a_sum_in_the_mode_as_it_is(dims, monkeypatch):
    take_over_device(monkeypatch)
    x = torch.randn(6, 37, 50, device=DEVICE)
    with pmpp.batch_invariant():
        for padding in (0, 7), (30, 0), (1, 2, 0, 0) if dims == (0, 2) else (1, 2, 3, 40):
            assert same_bits(torch.nn.functional.pad(x, padding).sum(dims), x.sum(dims))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_short_rows_keep_their_bits_when_the_result_is_transposed(kind):
    for shape, order in itertools.product(
        [(45, 7, 2), (100, 9, 8)], itertools.permutations(range(3))
    ):
        x = torch.randn(shape, device="cuda").bfloat16()
        stored = torch.empty_permuted(shape, order, dtype=x.dtype, device="cuda").copy_(x)
        for dim in range(3):
            assert same_bits(reduce(stored, kind, dim), reduce(x, kind, dim)), (shape, order, dim)


@pytest.mark.gpu
def test_no_route_copies_its_input():
    x = torch.randn(2, 1000, 1001, device="cuda").permute(2, 0, 1)
    calls = [torch.sum, torch.nansum, torch.mean, torch.var, torch.linalg.vector_norm]
    with pmpp.batch_invariant():
        for call, dims in itertools.product(calls, [(0, 1, 2), (1, 2), (0, 2)]):
            assert Machine().extra_bytes(partial(call, x, dim=dims)) < x.nbytes // 8


@pytest.mark.gpu
@pytest.mark.parametrize("length", [17, 5000, 151_936, 3_000_001])
def test_a_prefix_sum_follows_neither_leading_zeros_nor_later_values(length):
    # With so wide a range, even the order of the additions in fp64 would show.
    x = torch.randn(3, length, device="cuda") * torch.randn(3, length, device="cuda").mul(9).exp()
    x[1, : length // 3], x[2] = 0, 0
    whole, scale = reduce(x, "cumsum"), x.double().abs().cumsum(1)
    assert ((whole - x.double().cumsum(1)).abs() <= 1e-6 * scale).all()
    assert same_bits(reduce(x[1, length // 3 :], "cumsum"), whole[1, length // 3 :])
    assert same_bits(reduce(x[:, : length // 2], "cumsum"), whole[:, : length // 2])
    assert same_bits(reduce(x.T.contiguous(), "cumsum", 0).T, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_a_softmax_has_the_same_bits_in_any_order(kind):
    for length in (7, 1000, 50257):
        x, order = torch.randn(5, length, device="cuda") * 5, torch.randperm(length)
        assert same_bits(reduce(x[:, order], kind), reduce(x, kind)[:, order])


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1 << 23, 1 << 25])
def test_a_long_softmax_does_not_overflow(length):
    assert (reduce(torch.zeros(length, device="cuda"), "softmax") == 1 / length).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [3, 70, 270_000])
def test_special_values_are_as_in_torch(device, kind, length):
    x = torch.ones(6, length, device=device)
    x[0, 1], x[1, 1], x[2, 1], x[3], x[4] = torch.nan, torch.inf, -torch.inf, -torch.inf, -0.0
    x[5, :2] = torch.tensor([torch.inf, -torch.inf])
    expected = ORACLES[kind](x.cpu().double(), 1).float()
    torch.testing.assert_close(reduce(x, kind).cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_plans_cover_every_element_with_a_legal_launch(kind):
    big = [((1, 1 << 33), 1), ((1 << 28, 3), 1), ((1 << 26, 2), 0), ((1, 1), 0)]
    for shape, dim in SHAPES + big:
        for dtype in DTYPES:
            x = torch.empty(shape, dtype=dtype, device="meta")
            options = {"kind": kind, "dim": dim, "keepdim": False, "widen": False}
            options |= {"parameter": 1.0, "axes": 1}
            out = torch.empty(OP.check(x, **options).shape, dtype=dtype, device="meta")
            plan = cuda.plan(describe(out, x, **options), H100)
            assert plan.scratch <= max(x.nbytes // 8, 4096)
            for step in plan.steps:
                settings = step.settings
                assert step.kernel in VARIANTS
                assert settings.get("threads", 0) <= 1024 and 0 < settings["blocks"] < 1 << 31
                if kind == "cumsum":
                    span = 16 << settings["log2_runs"] + settings["log2_tiles"]
                    assert span * settings["spans"] >= settings["length"]
                else:
                    *_, access, name = step.kernel.split("_")
                    width = 16 // getattr(torch, name).itemsize if access == "along" else 1
                    leaves = settings["chunks"] * settings["leaves"] << settings["log2_lanes"]
                    assert leaves * REDUCE_LOADS[name][access] * width >= settings["sizes"][0]


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.ones(3).double(), {}, TypeError, "x has dtype torch.float64"),
        (torch.ones(3), {"kind": "median"}, ValueError, "kind is 'median'"),
        (torch.ones(3), {"dim": 1}, ValueError, "dim is 1"),
        (torch.ones(3), {"axes": 2}, ValueError, "axes is 2"),
        (torch.ones(3, 3), {"axes": 2, "kind": "softmax"}, ValueError, "from 1 to 1"),
        (torch.ones(0), {}, ValueError, "no axis with elements"),
    ],
)
def test_bad_input(x, options, error, message):
    with pytest.raises(error, match=message):
        torch.ops.pmpp._reduce(x, **{"kind": "sum", "dim": 0, **options})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_mean_is_accurate_and_the_same_in_any_order(device, dim):
    x = (torch.randn(9, 3000) + 1) * torch.logspace(-12, 16, 9)[:, None]
    x[0], x[1, 0], x[2, 0], x[3, 0] = 0, torch.nan, torch.inf, -torch.inf
    x[4, :2] = torch.tensor([torch.inf, -torch.inf])
    x = torch.cat([x, torch.randn(3, 3000).mul(3).exp() * 1e-12, torch.full((1, 3000), 3e38)])
    found = reduce(x.movedim(1, dim).contiguous().to(device), "mean", dim).cpu()
    torch.testing.assert_close(
        found.double(), x.double().mean(1), rtol=1e-6, atol=0, equal_nan=True
    )
    assert_same_bits(reduce(x[:, torch.randperm(3000)], "mean", 1), found)
