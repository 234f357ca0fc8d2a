"""vadd's results, against torch.add and literal values, in every back end."""

import itertools
import math
import random

import pytest
import torch
from support import Guarded, assert_same_bits
from support.vadd import ADDABLE, FLOATS, LAYOUTS, UNSIGNED, values

import pmpp
from pmpp.core.card import card_of
from pmpp.problems.vadd import describe, torch_rounds_once

# The interpreter computes with NumPy, which warns of the infinities and NaN that are tested.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def dtypes_of(target, dtypes):
    return [dtype for dtype in dtypes if not (target.interpreted and dtype == torch.bfloat16)]


def source(target, dtype):
    return lambda *shape: values(math.prod(shape), dtype, target.device).view(shape)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout):
    # On a GPU the second side is large enough for the launch shapes of large problems.
    for side in (80, 2064) if target.device == "cuda" else (80,):
        a, b = LAYOUTS[layout](source(target, torch.float16), side)
        result, expected = pmpp.vadd(a, b, backend=target.backend), a + b
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()


@pytest.mark.parametrize("dtype", ADDABLE, ids=str)
def test_sizes_around_a_vector(target, dtype):
    if not dtypes_of(target, [dtype]):
        pytest.skip("the interpreter gets bf16 wrong")
    for count in 0, 1, 15, 16, 4096, 4099:
        a, b = values(count, dtype, target.device), values(count, dtype, target.device)
        out = Guarded((count,), dtype, target.device)
        assert pmpp.vadd(a, b, backend=target.backend, out=out.tensor) is out.tensor
        assert_same_bits(out.tensor, a + b)
        out.assert_intact()


@pytest.mark.parametrize("first", ADDABLE + UNSIGNED, ids=str)
def test_promotion(target, first):
    seconds = FLOATS if first in UNSIGNED else ADDABLE
    if target.backend == "triton" and not target.interpreted:  # Each pair is a compilation.
        seconds = random.Random(str(first)).sample(seconds, 2)
    for pair in ((first, second) for second in seconds):
        if len(dtypes_of(target, pair)) == 2:
            a, b = (values(256, dtype, target.device) for dtype in pair)
            assert_same_bits(pmpp.vadd(a, b, backend=target.backend), a + b)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "alpha", "expected"),
    [
        ([127, -128], [1, -1], torch.int8, 1, [-128, 127]),
        ([1, 200], [2, 100], torch.uint8, -1, [255, 100]),
        ([65535, 1], [2, 2], torch.uint16, 40000, [14463, 14465]),
        ([2**32 - 1, 1], [2, 2], torch.uint32, 1, [1, 3]),
        ([2**64 - 1, 1], [2, 2], torch.uint64, -1, [2**64 - 3, 2**64 - 1]),
        ([0, 0], [1, 3], torch.int64, 2**60 + 1, [2**60 + 1, 3 * 2**60 + 3]),
        ([False, True], [True, True], torch.bool, False, [False, True]),
        ([False, False], [True, False], torch.bool, 256, [True, False]),
        ([-0.0, 0.0], [-0.0, -0.0], torch.float32, 1, [-0.0, 0.0]),
        ([2**-149, 0], [2**-149, 2**-149], torch.float32, 1, [2**-148, 2**-149]),
        ([0, 0], [1, 2], torch.float64, 0.1, [0.1, 0.2]),
        # Rounding this alpha to fp64 first would make it a tie, which rounds down.
        ([0, 0], [1, 0], torch.float32, 2**60 + 2**36 + 1, [2.0**60 + 2.0**37, 0]),
    ],
)
def test_literal_values(target, a, b, dtype, alpha, expected):
    a, b, expected = (torch.tensor(x, dtype=dtype, device=target.device) for x in (a, b, expected))
    assert_same_bits(pmpp.vadd(a, b, alpha=alpha, backend=target.backend), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_integer_reaches_bfloat16_through_fp32(target, dtype):
    if target.interpreted:
        pytest.skip("the interpreter gets bf16 wrong")
    # In fp32 this is a tie, which rounds down. Rounded once, it would go up.
    a = torch.full((64,), 2**30 + 2**22 + 1, dtype=dtype, device=target.device)
    out = a.new_zeros(64, dtype=torch.bfloat16)
    assert pmpp.vadd(a, out, backend=target.backend).tolist() == [2**30] * 64
    assert pmpp.vadd(a, a * 0, backend=target.backend, out=out).tolist() == [2**30] * 64


@pytest.mark.parametrize("once", [False, True], ids=["twice", "once"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fp64_reaches_16_bits_as_in_either_kind_of_torch(target, dtype, once, monkeypatch):
    if not dtypes_of(target, [dtype]):
        pytest.skip("the interpreter gets bf16 wrong")
    if once != torch_rounds_once():
        if target.backend == "torch":
            pytest.skip("this torch is of the other kind")
        monkeypatch.setattr("pmpp.problems.vadd.torch_rounds_once", lambda: once)
    step, tiny = torch.finfo(dtype).eps, 2**-40
    pairs = [
        (1 + step / 2 + tiny, 1 + step * once),
        (-1 - 3 * step / 2 + tiny, -1 - step * (2 - once)),
        *((1 + step / 2, 1), (1e300, math.inf), (-1e-300, -0.0), (math.nan, math.nan)),
    ]
    # Plans are cached by shape, and no other test has these.
    shape = (1,) * (5 + once) + (-1,)
    wide, expected = torch.tensor(pairs, dtype=torch.float64, device=target.device).T
    out, zero = expected.new_empty(6, dtype=dtype).view(shape), wide.new_full((), -0.0)
    pmpp.vadd(wide.view(shape), zero, backend=target.backend, out=out)
    assert_same_bits(out.flatten(), expected.to(dtype))
    assert pmpp.vadd(out.zero_(), wide[0], backend=target.backend).eq(pairs[0][1]).all()


def test_alpha_may_change_between_calls(target):
    a = torch.ones(16, device=target.device)
    for alpha in 0.5, 2.0, 2, 3, -0.25:
        assert pmpp.vadd(a, a, alpha=alpha, backend=target.backend).tolist() == [1 + alpha] * 16
    with pytest.raises(ValueError, match="alpha"):
        pmpp.vadd(a, a, alpha=1e39, backend=target.backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_cpu_scalar_in_either_position(backend, dtype):
    tensor = values(4096, dtype, "cuda")
    numbers = (0.1, 70000.0) if dtype.is_floating_point else (5, 1000)
    for number in numbers:
        scalar = torch.tensor(number)
        for a, b in (tensor, scalar), (scalar, tensor):
            assert_same_bits(pmpp.vadd(a, b, alpha=3, backend=backend), torch.add(a, b, alpha=3))


@pytest.mark.parametrize("offsets", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (3, 3, 3), (1, 2, 7)])
def test_misaligned_operands(target, offsets):
    count = 5003
    a, b = (values(count + skip, torch.float16, target.device)[skip:] for skip in offsets[:2])
    out = Guarded((count,), torch.float16, target.device, offset=offsets[2])
    pmpp.vadd(a, b, backend=target.backend, out=out.tensor)
    assert_same_bits(out.tensor, a + b)
    out.assert_intact()


@pytest.mark.parametrize("layout", ["dense", "transposed", "misaligned differently"])
@pytest.mark.parametrize("which", [0, 1])
def test_out_may_be_an_input(target, layout, which):
    operands = LAYOUTS[layout](source(target, torch.float16), 80)
    expected = torch.add(*operands)
    pmpp.vadd(*operands, backend=target.backend, out=operands[which])
    assert_same_bits(operands[which], expected)


def test_negated_views(target):
    a, b, stored = (values(64, torch.float32, target.device) for _ in range(3))
    pmpp.vadd(torch._neg_view(a), b, backend=target.backend, out=torch._neg_view(stored))
    assert_same_bits(stored, -(-a + b))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_chain_of_calls_sees_each_earlier_result(backend):
    """Each launch starts, and prefetches, while the one that writes its input still runs."""
    x, y = torch.zeros(2, 512, 512, device="cuda")
    one = torch.ones_like(x)
    pmpp.vadd(x, one, backend=backend, out=y)
    pmpp.vadd(one, y.T, backend=backend, out=one.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            pmpp.vadd(x, one, backend=backend, out=y)
            pmpp.vadd(one, y.T, backend=backend, out=x)
    graph.replay()
    assert x.unique().tolist() == [100]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_operands_are_not_copied(backend):
    for layout in "dense", "transposed", "column", "mixed", "misaligned differently":
        a, b = LAYOUTS[layout](lambda *shape: torch.ones(shape, device="cuda").half(), 80)
        out = a + b
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        pmpp.vadd(a, b, backend=backend, out=out)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before, layout


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_past_two_to_the_31_elements(backend):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    a = torch.ones(2**31 + 1, dtype=torch.float16, device="cuda")
    pmpp.vadd(a, a, backend=backend, out=a)
    assert [bound.item() for bound in a.aminmax()] == [2, 2]
    a[-1] = 5
    assert pmpp.vadd(a[:: 2**30], a[:3], backend=backend).tolist() == [4, 4, 7]
    del a
    torch.cuda.empty_cache()


@pytest.mark.parametrize("layout", ["dense", "transposed", "column", "misaligned differently"])
def test_triton_in_pieces(layout):
    """What happens past 2^30 elements, with a limit small enough to run anywhere."""
    from pmpp.triton_ops.vadd.launch import prepare

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    a, b = LAYOUTS[layout](lambda *shape: torch.randn(shape, device=device), 48)
    out = Guarded(a.shape, a.dtype, device)
    problem = describe(out.tensor, a, b, alpha=1)
    prepare(problem, card_of(device), limit=1024)(out.tensor, a, b, alpha=1)
    assert_same_bits(out.tensor, a + b)
    out.assert_intact()


def test_result_strides_are_torchs():
    rng = random.Random(0)

    def operand(shape):
        shape = [1 if rng.random() < 0.15 else size for size in shape][rng.choice([0, 0, 0, 1]) :]
        order = rng.sample(range(len(shape)), len(shape))
        if len(shape) == 4 and rng.random() < 0.4:
            order = [0, 2, 3, 1]
        strides = torch.empty_permuted(shape, order).stride()
        if rng.random() < 0.3:
            strides = [rng.choice([step, step, 2 * step, 0, 1]) for step in strides]
        return torch.zeros(4096).as_strided(shape, strides)

    for _ in range(1500):
        shape = rng.choices([0, 1, 2, 3], weights=[1, 6, 6, 6], k=rng.randrange(6))
        a = operand(shape)
        b = a if rng.random() < 0.2 else operand(shape)
        expected = a + b
        result = pmpp.ops.vadd.op.check(a, b, alpha=1)
        assert (result.shape, result.strides) == (expected.shape, expected.stride()), [
            (each.shape, each.stride()) for each in (a, b)
        ]


def test_result_dtypes_are_torchs():
    for first, second in itertools.product(ADDABLE, repeat=2):
        for shape in (), (2,):
            a, b = torch.ones(2, dtype=first), torch.ones(shape, dtype=second)
            assert pmpp.vadd(a.to("meta"), b.to("meta")).dtype == (a + b).dtype


@pytest.mark.parametrize(
    ("a", "b", "alpha", "error", "message"),
    [
        (torch.complex64, torch.float32, 1, TypeError, "a has dtype torch.complex64"),
        (torch.float32, torch.float8_e5m2, 1, TypeError, "b has dtype torch.float8_e5m2"),
        (torch.uint16, torch.int32, 1, TypeError, "no common dtype"),
        (torch.int32, torch.int32, 1.0, TypeError, "alpha must be an integer"),
        (torch.float32, torch.float32, True, TypeError, "needs a bool result"),
        (torch.float32, torch.float32, 1j, TypeError, "alpha must be real"),
        (torch.int8, torch.int8, 128, ValueError, "alpha=128 does not fit"),
        (torch.uint8, torch.uint8, -256, ValueError, "alpha=-256 does not fit"),
    ],
)
def test_refused_dtypes_and_alphas(target, a, b, alpha, error, message):
    a, b = (torch.empty(4, dtype=dtype, device=target.device) for dtype in (a, b))
    with pytest.raises(error, match=message):
        pmpp.vadd(a, b, alpha=alpha, backend=target.backend)


def test_refused_shapes(target):
    a, b = torch.ones(2, 3, device=target.device), torch.ones(4, device=target.device)
    with pytest.raises(ValueError, match=r"a \(2, 3\) and b \(4,\) do not broadcast"):
        pmpp.vadd(a, b, backend=target.backend)
