"""The two ops of a recurrent layer, against their definitions and in pieces."""

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE
from support.recurrence import operands, stepwise
from torch.nn import functional

import pmpp  # noqa: F401

ON_GPU = DEVICE == "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16] if ON_GPU else [torch.float32]
RULES = ["add", "delta", "row_delta"]
#: Heads, and the sides of a state.
SIZES = [(2, 10, 7), *([(4, 128, 128), (2, 96, 192), (2, 256, 36)] if ON_GPU else [])]

recur = torch.ops.pmpp._linear_attention
convolve = torch.ops.pmpp._causal_convolution


def assert_close(actual, expected):
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 2e-5) * expected.abs().max().item()
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=tolerance, rtol=0)


def numbered(batch, tokens):
    return (torch.rand(batch, tokens, device=DEVICE) < 0.1).cumsum(1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_the_recurrence_is_right(rule, sizes, dtype):
    tensors, options = operands(rule, 2, 70, *sizes, dtype, DEVICE)
    for given in tensors[:5], [*tensors, numbered(2, 70)]:
        for pair in zip(recur(*given, **options), stepwise(*given, **options), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("rule", RULES)
def test_its_gradients_are_right(rule):
    tensors, options = operands(rule, 2, 70, 2, 6, 5, torch.float32, DEVICE)
    given = [*(each.clone().requires_grad_() for each in tensors), numbered(2, 70)]
    results = recur(*given, **options)
    grads = [torch.randn_like(each) for each in results]
    expected = torch.autograd.grad(stepwise(*given, **options), given[:6], grads)
    for pair in zip(torch.autograd.grad(results, given[:6], grads), expected, strict=True):
        assert_close(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_a_sequence_has_its_bits_in_any_batch_in_pieces_and_packed(rule, sizes):
    tensors, options = operands(rule, 40, 53, *sizes, torch.float32, DEVICE)
    out, final = recur(*tensors, **options)
    *row, state = (each[-1:] for each in tensors)
    outs = []
    for piece in zip(*(each.split([17, 0, 1, 3, 32], 1) for each in row), strict=True):
        part, state = recur(*piece, state, **options)
        outs.append(part)
    assert_same_bits(torch.cat(outs, 1), out[-1:])
    assert_same_bits(state, final[-1:])

    out, final = recur(*tensors[:5], **options)
    tensors[2][0, 5] = torch.nan  # It must not reach the next sequence.
    packed = [each[:3].flatten(0, 1)[None] for each in tensors[:5]]
    sequences = torch.arange(3 * 53, device=DEVICE)[None] // 53
    packed_out, packed_final = recur(*packed, None, sequences, **options)
    assert_same_bits(packed_out[0, 53:], out[1:3].flatten(0, 1))
    assert_same_bits(packed_final, final[2:3])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("batch", "side"), [(1, 128), (40, 128), (2, 256)])
@pytest.mark.parametrize("rule", RULES)
def test_decoding_a_square_state_has_the_bits_of_prefill(rule, batch, side, dtype):
    (*tokens, state), options = operands(rule, batch, 3, 4, side, side, dtype, DEVICE)
    out, final = recur(*tokens, state, **options)
    for at in range(3):
        part, state = recur(*(each[:, at : at + 1] for each in tokens), state, **options)
        assert_same_bits(part, out[:, at : at + 1])
    assert_same_bits(state, final)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_causal_convolution_keeps_sequences_apart(backend, dtype):
    x = torch.randn(2, 37, 48, device=DEVICE).to(dtype).mT
    weight, bias = (torch.randn(48, *taps, device=DEVICE).to(dtype) for taps in ([4], []))
    out = convolve(x, weight, bias, silu=True, backend=backend)
    padded = functional.pad(x.double(), (3, 0))
    sums = functional.conv1d(padded, weight.double()[:, None], bias.double(), groups=48)
    assert_close(out, functional.silu(sums))

    sequences = (torch.arange(74, device=DEVICE)[None] >= 37).long()
    packed = convolve(torch.cat([*x], 1)[None], weight, bias, sequences, silu=True, backend=backend)
    assert_close(packed[0], torch.cat([*out], 1))
    if backend == "triton":
        assert_same_bits(packed[0], torch.cat([*out], 1))
        last = convolve(
            x[1:, :, -5:].contiguous(), weight, bias, first=4, silu=True, backend=backend
        )
        assert_same_bits(last, out[1:, :, -1:])


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (1, lambda k: k[..., 1:], ValueError, r"k has shape \(2, 3, 1, 5\); it must be"),
        (3, torch.Tensor.half, TypeError, "g has dtype torch.float16"),
        (5, lambda state: state.mT, ValueError, r"state has shape \(2, 2, 5, 6\)"),
    ],
)
def test_bad_input_is_named(index, change, error, message):
    tensors, options = operands("delta", 2, 3, 2, 6, 5, torch.float32, DEVICE)
    tensors[index] = change(tensors[index])
    with pytest.raises(error, match=message):
        recur(*tensors, **options)
