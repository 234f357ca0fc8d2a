"""`scaled_dot_product_attention` in the mode keeps torch's meaning, layout and gradients."""

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE, device, pmpp_calls  # noqa: F401
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import pmpp

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("error:pmpp.batch_invariant"),
]
DTYPES = [torch.float32, *((torch.bfloat16, torch.float16) if DEVICE == "cuda" else ())]
GROUPED = {"enable_gqa": True}
#: The shapes of the queries, keys, values and mask, and the options.
CALLS = {
    "plain": ((2, 4, 40, 64), (2, 4, 50, 64), (2, 4, 50, 64), None, {}),
    "causal": (
        (2, 8, 70, 64),
        (2, 2, 70, 64),
        (2, 2, 70, 64),
        None,
        {"is_causal": True, **GROUPED},
    ),
    "wide causal": ((1, 2, 9, 32), (1, 2, 20, 32), (1, 2, 20, 32), None, {"is_causal": True}),
    "large heads": ((1, 2, 40, 256), (1, 1, 40, 256), (1, 1, 40, 256), None, GROUPED),
    "masked": ((2, 4, 9, 64), (2, 2, 20, 64), (2, 2, 20, 64), (2, 1, 9, 20), GROUPED),
    "odd sizes": ((2, 3, 9, 5), (2, 3, 20, 5), (2, 3, 20, 19), (9, 20), {}),
    "two axes": ((9, 16), (20, 16), (20, 8), None, {}),
    "three axes": ((3, 9, 16), (3, 20, 16), (3, 20, 16), (3, 1, 20), {}),
    "five axes": ((2, 3, 2, 9, 16), (2, 1, 2, 20, 16), (3, 2, 20, 16), (3, 1, 9, 20), {}),
    "one key head": ((1, 4, 9, 16), (2, 1, 20, 16), (2, 1, 20, 16), None, {}),
    "two groupings": ((1, 6, 9, 16), (1, 2, 20, 16), (1, 3, 20, 16), None, GROUPED),
    "negative scale": ((1, 2, 9, 16), (1, 2, 20, 16), (1, 2, 20, 16), None, {"scale": -0.3}),
    "zero scale": ((1, 2, 9, 16), (1, 2, 20, 16), (1, 2, 20, 16), None, {"scale": 0.0}),
}


def _tensors(name, dtype):
    shapes = [shape for shape in CALLS[name][:4] if shape]
    return [torch.randn(x, device=DEVICE, dtype=dtype, requires_grad=True) for x in shapes]


def _assert_near(found, expected):
    tolerance = max(8 * torch.finfo(found.dtype).eps, 1e-4)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(name, dtype):
    tensors, options = _tensors(name, dtype), CALLS[name][4]
    exact = [x.detach().double().requires_grad_() for x in tensors]
    expected = attention(*exact, **options)
    grad = torch.randn_like(expected, dtype=dtype)
    with pmpp.batch_invariant():
        found = attention(*tensors, **options)
        grads = torch.autograd.grad(found, tensors, grad)
        with torch.no_grad():
            assert_same_bits(attention(*tensors, **options), found)
    _assert_near(found, expected)
    for pair in zip(grads, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        _assert_near(*pair)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_that_sees_nothing_is_zero_and_spoils_no_gradient(dtype):
    q, k, v = _tensors("plain", dtype)
    mask = torch.ones(40, 50, dtype=torch.bool, device=DEVICE).tril(-3)
    with pmpp.batch_invariant():
        found = attention(q, k, v, mask)
        grads = torch.autograd.grad(found.sum(), (q, k, v))
    assert not found[:, :, :3].any() and not grads[0][:, :, :3].any()
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("way", ["autograd", "func", "checkpoint"])
def test_gradient_of_a_tensor_that_is_all_three_arguments(way, dtype):
    def loss(x):
        return attention(x, x, x, is_causal=True, scale=0.02).sum()

    x = _tensors("plain", dtype)[0]
    exact = x.detach().double().requires_grad_()
    with pmpp.batch_invariant():
        if way == "func":
            found = torch.func.grad(loss)(x.detach())
        else:
            total = checkpoint(loss, x, use_reentrant=False) if way == "checkpoint" else loss(x)
            (found,) = torch.autograd.grad(total, x)
    _assert_near(found, torch.autograd.grad(loss(exact), exact)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_strides_are_torchs(order, dtype):
    q, k, v = (x.permute(order).contiguous().permute(order) for x in _tensors("plain", dtype))
    expected = attention(q, k, v).stride()
    with pmpp.batch_invariant():
        assert attention(q, k, v).stride() == expected


@pytest.mark.parametrize(
    ("size", "dtype", "options", "reason"),
    [
        (8, torch.float32, {"dropout_p": 0.5}, "it has dropout"),
        (8, torch.float64, {}, "its dtype is torch.float64"),
        (520, torch.float32, {}, "its heads have more than 512 columns"),
    ],
)
def test_what_is_not_covered_warns(size, dtype, options, reason):
    x = torch.randn(1, 2, 3, size, device=DEVICE, dtype=dtype)
    with pmpp.batch_invariant(), pytest.warns(RuntimeWarning, match=f"attention .* since {reason}"):
        assert attention(x, x, x, **options).shape == x.shape


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 4, 3, 8), (1, 2, 3, 8), (1, 2, 3, 8)],
        [(1, 2, 3, 8), (1, 2, 3, 16), (1, 2, 3, 8)],
        [(1, 2, 3, 8), (1, 2, 3, 8), (1, 2, 3, 8), (3, 4)],
        [(8,), (8,), (8,)],
    ],
)
def test_errors_are_torchs(shapes):
    tensors = [torch.randn(shape, device=DEVICE) for shape in shapes]
    with pytest.raises(RuntimeError) as expected:
        attention(*tensors)
    with pmpp.batch_invariant(), pytest.raises(RuntimeError) as found:
        attention(*tensors)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    ("name", "dynamic"), [("causal", False), ("causal", True), ("masked", True)]
)
def test_compiled(name, dynamic):
    tensors, options = _tensors(name, DTYPES[-1]), CALLS[name][4]
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"

    def function(*tensors):
        return attention(*tensors, **options)

    with pmpp.batch_invariant():
        compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
        results = [each(*tensors) for each in (compiled, function)]
        grads = [torch.autograd.grad(x, tensors, torch.ones_like(x)) for x in results]
        assert "pmpp::_attention" in pmpp_calls(lambda: compiled(*tensors))
    assert_same_bits(*results)
    for found, expected in zip(*grads, strict=True):
        _assert_near(found, expected.double())
