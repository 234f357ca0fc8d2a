"""The backward ops on each back end, against autograd through the forward's formula."""

import math

import pytest
import torch
from support import assert_same_bits
from support.attention import HAS_GPU, Kernel, additive, causal
from support.attention_backward import (
    assert_gradients_close,
    backward_call,
    exact_gradients,
    gradients,
    split_arguments,
)
from support.triton_compile import Case, compile_launches

from pmpp.core.call import Call
from pmpp.core.card import H100
from pmpp.core.op import allocate
from pmpp.ops.attention.backward import OP
from pmpp.ops.attention.formula import formula

# The interpreter uses NumPy, which warns of NaN and infinity.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DEVICE = "cuda" if HAS_GPU else "cpu"
#: Several tiles and blocks of each back end, with a ragged last one.
ROWS = 421 if HAS_GPU else 75


def _inputs(kernel, batches=1, heads=2, key_heads=1, queries=ROWS, keys=ROWS, sizes=(64, 64)):
    q, k, v = kernel.inputs(batches, heads, key_heads, queries, keys, *sizes)
    return torch.randn_like(q[..., :1].expand(-1, -1, -1, v.shape[3])).contiguous(), q, k, v


def _check(kernel, inputs, **arguments):
    found = gradients(kernel.backend, *inputs, **arguments)
    assert_gradients_close(found, exact_gradients(*inputs, **arguments), kernel.dtype)
    if HAS_GPU:
        for ours, again in zip(found, gradients(kernel.backend, *inputs, **arguments), strict=True):
            assert_same_bits(ours, again)


def _at(*fractions, dtype=torch.int32):
    return torch.tensor([int(ROWS * x) for x in fractions], dtype=dtype, device=DEVICE)


def _holes(*shape):
    return torch.rand(*shape, ROWS, device=DEVICE) < 0.7


def _bias(*shape):
    return torch.randn(*shape, ROWS, device=DEVICE)


#: Each gives a call's arguments, for a batch of two with two heads.
FEATURES = {
    "plain": dict,
    "causal": lambda: {"is_causal": True},
    "window": lambda: {"window_left": ROWS // 2, "window_right": 3},
    "soft cap and sinks": lambda: {"softcap": 1.5, "sinks": torch.randn(2, device=DEVICE)},
    "used keys": lambda: {"seqused_k": _at(0.6, 0), "is_causal": True, "lower_right": True},
    "packed": lambda: {
        "cu_seqlens_q": _at(0, 0.1, 0.1, 1, 1.8, 1.8, dtype=torch.int64),
        "cu_seqlens_k": _at(0, 0.2, 0.3, 1, 1.7, 2),
        "is_causal": True,
        "lower_right": True,
    },
    "holes": lambda: {"mask": _holes(2, 1, 1), "is_causal": True},
    "a mask for each head": lambda: {
        "mask": torch.stack([causal(ROWS, ROWS, DEVICE, -9), ~causal(ROWS, ROWS, DEVICE, 40)])
    },
    "bias": lambda: {"mask": _bias(2, ROWS).where(_holes(ROWS), -math.inf), "softcap": 3.0},
    "a bias for each key": lambda: {"mask": _bias(2, 1, 1), "is_causal": True},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_features(kernel, feature):
    _check(kernel, _inputs(kernel, batches=2), **FEATURES[feature]())


@pytest.mark.parametrize("feature", FEATURES)
def test_the_formula(feature):
    inputs, arguments = torch.randn(4, 2, 2, ROWS, 8, device=DEVICE), FEATURES[feature]()
    found, expected = (
        gradients("torch", *inputs, **arguments),
        exact_gradients(*inputs, **arguments),
    )
    assert_gradients_close(found, expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(8, 8), (128, 128), (72, 120), (256, 256), (192, 128)], ids=str)
def test_head_sizes(kernel, sizes):
    # Each feature is another compilation for Triton.
    for feature in FEATURES if kernel.backend == "cuda" else ["causal"]:
        arguments = FEATURES[feature]()
        if "bias" in feature:  # The other tests have it in fp32.
            arguments["mask"] = arguments["mask"].to(kernel.dtype)
        _check(kernel, _inputs(kernel, batches=2, sizes=sizes), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(1, 8, 1, 1500, 1500), (5, 12, 4, 600, 600), (3, 4, 4, 2000, 77), (2, 4, 2, 1, 900)],
    ids=["split", "more work than SMs", "few keys", "one query"],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_shapes(kernel, shape, is_causal):
    _check(kernel, _inputs(kernel, *shape), is_causal=is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_widest_heads(dtype):
    kernel = Kernel("auto", dtype)
    _check(kernel, _inputs(kernel, sizes=(512, 512)), is_causal=True)


def test_lengths_out_of_range_are_not_followed(kernel):
    tensors, options = backward_call(*_inputs(kernel), is_causal=True, lower_right=True)
    wild = torch.tensor([-7, 2**31 - 1, 5, -(2**31), ROWS + 9], dtype=torch.int32, device=DEVICE)
    tensors[2].fill_(10)  # No weight then overflows, whichever keys a query is given.
    tensors = *tensors[:9], _at(0, 0.2, 0.1, 0.7, 3), wild, None
    found = torch.ops.pmpp._attention_backward(*tensors, **options, backend=kernel.backend)
    assert all(each.isfinite().all() for each in found)


def test_any_strides(kernel):
    grad, q, k, v = _inputs(kernel, batches=2, queries=ROWS // 2, sizes=(24, 40))
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    k, v = k[:1].expand_as(k), torch.cat([v, v], -1)[..., 1:41]
    _check(kernel, (grad.mT.contiguous().mT, q, k, v), mask=_holes(ROWS // 2).mT.contiguous().mT)


@pytest.mark.parametrize("how", ["boolean", "additive", "lengths"])
def test_nan_in_masked_places_reaches_no_gradient(kernel, how):
    """A padded query either sees nothing, or has a gradient of zero."""
    grad, q, k, v = inputs = _inputs(kernel)
    at = torch.arange(ROWS, device=DEVICE)
    is_real = (at >= 9) & (at < ROWS - 20) & (at % 7 != 3)
    arguments = {"mask": is_real[None], "is_causal": True, "softcap": 4.0}
    if how == "additive":
        arguments["mask"] = additive(is_real[None], kernel.dtype)
    elif how == "lengths":
        is_real, ends = at < ROWS // 2, _at(0, 0.2, 0.5)
        arguments = {"cu_seqlens_q": ends, "cu_seqlens_k": ends}
    grad[:, :, ~is_real] = 0
    expected = exact_gradients(*inputs, **arguments)
    q[:, :, ~is_real], k[:, :, ~is_real], v[:, :, ~is_real] = math.nan, math.nan, math.inf
    grad[:, :, ~is_real & ((at < 9) | (how == "lengths"))] = math.nan
    assert_gradients_close(gradients(kernel.backend, *inputs, **arguments), expected, kernel.dtype)


@pytest.mark.parametrize("spoiled", range(4), ids=["grad", "q", "k", "v"])
def test_nan_spoils_its_own_sequence_and_no_other(kernel, spoiled):
    inputs, ends = _inputs(kernel, heads=1), _at(0, 0.2, 0.6, 1)
    arguments = {"cu_seqlens_q": ends, "cu_seqlens_k": ends}
    expected = exact_gradients(*inputs, **arguments)
    inputs[spoiled][0, 0, ends[1], 5] = math.nan
    found = gradients(kernel.backend, *inputs, **arguments)
    for ours, exact in zip(found, expected, strict=True):
        assert not ours[0, 0, ends[1]].isfinite().any()
        ours[:, :, ends[1] : ends[2]] = exact[:, :, ends[1] : ends[2]] = 0
    assert_gradients_close(found, expected, kernel.dtype)


def test_a_row_with_the_lowest_value_on_every_key_weighs_them_evenly(kernel):
    mask = additive(causal(ROWS, ROWS, DEVICE, -9), torch.float32, torch.finfo(torch.float32).min)
    _check(kernel, _inputs(kernel), mask=mask)


def _through_autograd(attend, grad, *leaves):
    """First derivatives, second ones, and the tangent along the leaves themselves."""
    leaves = tuple(x.detach().requires_grad_() for x in leaves)
    first = torch.autograd.grad(attend(*leaves), leaves, grad, create_graph=True)
    second = torch.autograd.grad(sum(x.square().sum() for x in first), leaves)
    return *first, *second, torch.func.jvp(attend, leaves, leaves)[1]


@pytest.mark.parametrize("feature", ["window", "used keys", "packed", "holes", "bias"])
def test_autograd_reaches_every_argument(feature):
    arguments = {**FEATURES[feature](), "softcap": 2.0}
    grad, *leaves = torch.randn(4, 2, 2, ROWS, 16, device=DEVICE)
    leaves.append(torch.randn(2, device=DEVICE))
    if feature == "bias":
        leaves.append(arguments.pop("mask").clamp(min=-5))

    def attend(function):
        def call(q, k, v, sinks, *bias):
            named = {**arguments, "sinks": sinks, **dict(zip(["mask"], bias, strict=False))}
            tensors, options = split_arguments(q, named)
            return function(q, k, v, *tensors, None, None, widen=False, **options)[0]

        return call

    found = _through_autograd(attend(torch.ops.pmpp._attention), grad, *leaves)
    exact = _through_autograd(attend(formula), grad.double(), *(x.double() for x in leaves))
    for ours, expected in zip(found, exact, strict=True):
        assert (ours - expected).norm() <= 1e-4 * expected.norm()


def test_no_queries_give_gradients_of_zero():
    k = torch.randn(1, 1, 4, 8, device=DEVICE, requires_grad=True)
    result = torch.ops.pmpp._attention(k[:, :, :0], k, k, scale=1.0)[0]
    assert torch.autograd.grad(result.sum(), k)[0].count_nonzero() == 0


def test_a_paged_call_has_no_gradient():
    x, table = torch.randn(1, 1, 4, 8, requires_grad=True), torch.zeros(1, 1, dtype=torch.int32)
    result = torch.ops.pmpp._attention(
        x, x, x, seqused_k=table[0] + 4, block_table=table, scale=1.0
    )
    with pytest.raises(NotImplementedError, match="block_table has no derivative"):
        result[0].sum().backward()


def test_bad_calls_are_refused():
    x = torch.randn(1, 2, 4, 8)
    tensors, options = backward_call(x, x, x, x, mask=torch.ones(4, 4, dtype=torch.bool))
    for at, wrong, error, message in (
        (0, x[:, :, :3], ValueError, r"grad has shape \(1, 2, 3, 8\)"),
        (1, x.half(), TypeError, "result"),
        (2, x, ValueError, "lse has shape"),
        (7, None, ValueError, "must come with its extents"),
    ):
        with pytest.raises(error, match=message):
            torch.ops.pmpp._attention_backward(*tensors[:at], wrong, *tensors[at + 1 :], **options)
    with pytest.raises(TypeError, match="additive"):
        torch.ops.pmpp._attention_mask_gradient(*tensors, **options)


def _plan(heads, key_heads, length, size=128, dtype=torch.bfloat16):
    q, k = (torch.empty(1, n, length, size, dtype=dtype, device="meta") for n in (heads, key_heads))
    call = Call.bind(OP, (q, q, q[..., 0].float(), q, k, k), {"scale": 1.0, "is_causal": True})
    return OP.cuda(call.describe(tuple(map(allocate, call.results()))), H100)


def test_scratch_is_a_few_words_for_each_query():
    assert _plan(32, 8, 131_072).scratch < 25 * 32 * 131_072


@pytest.mark.parametrize(("key_heads", "splits"), [(32, 1), (16, 1), (4, 3), (1, 10)])
def test_keys_are_split_only_where_sms_would_idle(key_heads, splits):
    steps = _plan(32, key_heads, 2048).steps
    assert (steps[1].settings["splits"], len(steps)) == (splits, 3 + (splits > 1))


@pytest.mark.slow
def test_tritons_largest_tiles_fit_the_smallest_card():
    x = torch.zeros(1, 1, 32, 512)
    compile_launches(OP.name, [Case(*backward_call(x, x, x, x))], archs=(86,))
