"""A query's bits follow only the keys that it sees. They are compared before the last rounding."""

import pytest
import torch
from support import assert_same_bits
from support.attention import HAS_GPU, additive, causal, length, slow
from torch.nn.functional import pad

#: Enough on a GPU for two consumers in a block, and for three chunks.
HEADS, KEY_HEADS, LENGTH = (12, 2, 1300) if HAS_GPU else (1, 1, length(600))
FORMS = {
    "bool": lambda mask, dtype: mask,
    "infinite": additive,
    "lowest": lambda mask, dtype: additive(mask, dtype, torch.finfo(dtype).min),
}


@pytest.fixture(params=[64, 128, 256] if HAS_GPU else [16])
def sequence(request, kernel):
    """One sequence's inputs, and the result of its causal prefill."""
    if kernel.backend == "triton" and request.param > 64 and kernel.dtype != torch.float32:
        pytest.skip("compiling takes long, and fp32 covers these tiles")
    inputs = kernel.inputs(1, HEADS, KEY_HEADS, LENGTH, LENGTH, request.param)
    return *inputs, kernel(*inputs, is_causal=True)[0]


def _padded(x, left, right):
    """With junk in the padding, and another sequence before it."""
    junk = torch.randn(2, x.shape[1], left + x.shape[2] + right, x.shape[3], device=x.device) * 9
    junk[1, :, left : left + x.shape[2]] = x[0]
    return junk.to(x.dtype)


@pytest.mark.gpu
def test_batch_and_repeated_heads(kernel, sequence):
    q, k, v, alone = sequence
    k, v = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))
    assert_same_bits(kernel(*(_padded(x, 0, 0) for x in (q, k, v)), is_causal=True)[0][1:], alone)


@pytest.mark.parametrize(
    "case",
    [
        ("bool", 213, 0, "itself"),
        *slow(("bool", 0, 0, "nothing"), ("bool", 1, 77, "nothing"), ("bool", 613, 0, "all")),
        *slow(("infinite", 130, 5, "nothing"), ("lowest", 37, 300, "nothing")),
    ],
    ids=str,
)
def test_padded_prefill(kernel, sequence, case):
    (form, left, right, padding_sees), (*inputs, alone) = case, sequence
    left, right = length(left), length(right)
    total = left + LENGTH + right
    mask = causal(total, total, kernel.device).repeat(2, 1, 1, 1)
    mask[1, ..., :left] = mask[1, ..., left + LENGTH :] = False
    mask[1, :, :left] = padding_sees == "all"
    if padding_sees == "itself":
        mask.diagonal(dim1=2, dim2=3).fill_(True)
    found = kernel(*(_padded(x, left, right) for x in inputs), FORMS[form](mask, kernel.dtype))[0]
    assert_same_bits(found[1:, :, left : left + LENGTH], alone)


@pytest.mark.parametrize("count", [1, *slow(5, 200)])
def test_steps_with_dynamic_and_static_caches(kernel, sequence, count):
    q, k, v, alone = sequence
    count, left = length(count), length(45)
    cache = [_padded(x, left, length(900)) for x in (k, v)]
    for end in (count, 128, 512, 513, 1025, LENGTH) if HAS_GPU else (LENGTH,):
        start = max(end - count, 0)
        step, expected = q[:, :, start:end], alone[:, :, start:end]
        mask = causal(end - start, end, kernel.device, start)
        found = kernel(step, k[:, :, :end], v[:, :, :end], None if count == 1 else mask)[0]
        assert_same_bits(found, expected)
        mask = pad(mask, (left, cache[0].shape[2] - left - end))
        assert_same_bits(kernel(_padded(step, 0, 0), *cache, mask)[0][1:], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("batches", [1, 3, 200])
@pytest.mark.parametrize("keys", [1024, 2500, 4096, 5000])
def test_decode_equals_prefill_however_its_chunks_are_combined(kernel, batches, keys):
    """On Hopper that is in a cluster, in the combine kernel, or in one CTA for a large batch."""
    q, k, v = kernel.inputs(1, 4, 1, 40, keys, 64)
    mask = torch.arange(keys, device=kernel.device) >= 37
    expected = [each[:, :, -1:] for each in kernel(q, k, v, mask)]
    found = kernel(*(x.expand(batches, -1, -1, -1) for x in (q[:, :, -1:], k, v)), mask)
    for ours, alone in zip(found, expected, strict=True):
        assert_same_bits(ours, alone.expand_as(ours))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["bool", "lowest"])
def test_padded_encoder(kernel, form):
    inputs = kernel.inputs(1, 2, 2, length(600), length(600), 64)
    size, left, right = length(600), length(70), length(500)
    mask = torch.ones(2, 1, 1, left + size + right, dtype=torch.bool, device=kernel.device)
    mask[1, ..., :left] = mask[1, ..., left + size :] = False
    found = kernel(*(_padded(x, left, right) for x in inputs), FORMS[form](mask, kernel.dtype))[0]
    assert_same_bits(found[1:, :, left : left + size], kernel(*inputs)[0])


@pytest.mark.gpu
def test_a_neighbours_holes_change_nothing(kernel, sequence):
    *inputs, alone = sequence
    mask = causal(LENGTH, LENGTH, kernel.device)
    mask[1::2, 1::3] = False
    assert_same_bits(kernel(*inputs, mask)[0][:, :, ::2], alone[:, :, ::2])
