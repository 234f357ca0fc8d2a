"""`causal_lower_right`, jagged tensors and `varlen_attn` give a sequence the bits it has alone."""

import itertools

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE, device, pmpp_calls  # noqa: F401
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as attention

import pmpp

ON_GPU = DEVICE == "cuda"
DTYPE, LENGTHS = (torch.bfloat16, (700, 1, 130, 61)) if ON_GPU else (torch.float32, (9, 1, 4))
ENDS = [0, *itertools.accumulate(LENGTHS)]
LONGEST, BACKEND = max(LENGTHS), "inductor" if ON_GPU else "aot_eager"

pytestmark = pytest.mark.filterwarnings("error:pmpp")


@pytest.fixture
def tokens(device):  # noqa: F811
    """Packed queries, keys and values, in the mode."""
    with pmpp.batch_invariant():
        yield [
            torch.randn(ENDS[-1], 2, 64, device=device, dtype=DTYPE, requires_grad=True)
            for _ in "qkv"
        ]


def one_by_one(tokens, mask=lambda length: None, **options):
    pieces = zip(*(x.transpose(0, 1).split(LENGTHS, 1) for x in tokens), strict=True)
    return torch.cat([attention(*x, mask(x[0].shape[1]), **options) for x in pieces], 1).transpose(
        0, 1
    )


def assert_same(found, expected, tokens):
    assert_same_bits(found, expected)
    grad = torch.randn_like(found)
    grads = [torch.autograd.grad(x, tokens, grad) for x in (found, expected)]
    torch.testing.assert_close(*grads, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_later_chunk_under_causal_lower_right(tokens, is_compiled):
    q, k, v = (x.transpose(0, 1)[None] for x in tokens)
    queries = LENGTHS[-1]
    mask = causal_lower_right(queries, ENDS[-1])

    def chunk(q, k, v):
        return attention(q[:, :, -queries:], k, v, mask)

    run = torch.compile(chunk, backend=BACKEND) if is_compiled else chunk
    assert_same(run(q, k, v), attention(q, k, v, is_causal=True)[:, :, -queries:], tokens)
    assert "pmpp::_attention" in pmpp_calls(lambda: run(q, k, v))


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(tokens, is_causal):
    offsets = torch.tensor(ENDS, device=DEVICE)
    nested = [torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in tokens]

    def attend(*tensors):
        return (attention(*tensors, is_causal=is_causal) * tensors[0]).transpose(1, 2).values()

    run = torch.compile(attend, backend=BACKEND, fullgraph=True) if is_causal else attend
    assert_same(run(*nested), one_by_one(tokens, is_causal=is_causal) * tokens[0], tokens)


def test_jagged_tensors_with_gaps(tokens):
    starts, lengths = (torch.tensor(x, device=DEVICE) for x in ([0, 4, 9], [3, 2]))
    nested = [torch.nested.nested_tensor_from_jagged(x[:9], starts, lengths) for x in tokens]
    found = attention(*(x.transpose(1, 2) for x in nested)).unbind()[1]
    assert_same_bits(found, attention(*(x[4:6].transpose(0, 1) for x in tokens)))


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (LONGEST // 4, 0), (2, 3)], ids=str)
def test_varlen_attn(tokens, window):
    ends = torch.tensor(ENDS, device=DEVICE, dtype=torch.int32)
    left, right = (LONGEST if reach < 0 else reach for reach in window)

    def attend(*tensors):
        options = {"window_size": window, "return_aux": varlen.AuxRequest(lse=True)}
        return varlen.varlen_attn(*tensors, ends, ends, LONGEST, LONGEST, **options)

    def band(length):
        return torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril(right).triu(-left)

    is_compiled = window == (-1, 0)
    found, lse = (
        torch.compile(attend, backend=BACKEND, fullgraph=True) if is_compiled else attend
    )(*tokens)
    assert_same(found, one_by_one(tokens, band), tokens)
    q, k = (x[LONGEST].float() for x in tokens[:2])  # This token is a sequence of its own.
    torch.testing.assert_close(lse[:, LONGEST], (q * k).sum(1) / 8, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="this torch has no paged form")
@torch.no_grad()
def test_varlen_attn_on_pages_into_out(tokens):
    q, k, v = (x[:8] for x in tokens)
    table, ends, used = (torch.tensor(x, device=DEVICE).int() for x in ([[1, 0]], [0, 3], [7]))
    pages = [x.unflatten(0, (2, 4)).flip(0) for x in (k, v)]
    out, options = torch.empty_like(q[:3]), {"seqused_k": used, "block_table": table}
    varlen.varlen_attn_out(out, q[4:7], *pages, ends, None, 3, 7, window_size=(-1, 0), **options)
    expected = attention(*(x[:7].transpose(0, 1) for x in (q, k, v)), is_causal=True)
    assert_same_bits(out, expected[:, 4:].transpose(0, 1))


def test_dropout_is_left_to_torch_with_a_warning(tokens):
    q, k, v = (x.transpose(0, 1)[None] for x in tokens)
    with pytest.warns(RuntimeWarning, match="attention.* may depend on the batch"):
        attention(q[:, :, :2], k, v, causal_lower_right(2, ENDS[-1]), dropout_p=0.5)
