"""What the tests of attention share: inputs, masks and an oracle."""

import math

import pytest
import torch

HAS_GPU = torch.cuda.is_available()


class Kernel:
    """A back end and a dtype."""

    device = "cuda" if HAS_GPU else "cpu"

    def __init__(self, backend, dtype):
        self.backend, self.dtype = backend, dtype

    def inputs(self, batches, heads, key_heads, queries, keys, size, value_size=None):
        shapes = [
            (batches, heads, queries, size),
            (batches, key_heads, keys, size),
            (batches, key_heads, keys, value_size or size),
        ]
        return [torch.randn(shape, device=self.device).to(self.dtype) for shape in shapes]

    def __call__(self, q, k, v, mask=None, **options):
        """The result before its last rounding, and the log-sum-exp."""
        options = {"scale": q.shape[-1] ** -0.5, "widen": True, **options}
        return torch.ops.pmpp._attention(q, k, v, mask, **options, backend=self.backend)


def slow(*values):
    """Cases that only a GPU runs. The interpreter takes about a second for each call."""
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


def length(on_gpu):
    """A length that spans as many chunks in the interpreter as `on_gpu` does on a GPU."""
    return on_gpu if HAS_GPU else max(on_gpu // 8, min(on_gpu, 3))


def causal(queries, keys, device, first_query=0):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(first_query)


def additive(mask, dtype, penalty=-math.inf):
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, penalty)


def band(queries, keys, device, left=-1, right=-1, lower_right=False):
    """The boolean mask of a window around the diagonal. A side of -1 has no bound."""
    first = keys - queries if lower_right else 0
    mask = causal(queries, keys, device, keys + queries if right < 0 else first + right)
    return mask if left < 0 else mask.triu(first - left)


def oracle(q, k, v, mask=None, *, is_causal=False, scale=None, softcap=0.0, sinks=None):
    """Attention and its log-sum-exp in fp64. Both are zero for a row that sees no key."""
    group = q.shape[1] // k.shape[1]
    scores = torch.einsum("bhgle,bhse->bhgls", q.double().unflatten(1, (-1, group)), k.double())
    scores = scores.flatten(1, 2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + (additive(mask, scores.dtype) if mask.dtype == torch.bool else mask)
    if is_causal:
        scores = scores + additive(causal(*scores.shape[2:], q.device), scores.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double().view(-1, 1, 1).expand(*q.shape[:3], 1)], 3)
        v = torch.nn.functional.pad(v, (0, 0, 0, 1))
    peak = scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.where(total > 0, 1.0)
    result = (weights / total) @ v.double().repeat_interleave(group, 1)
    return result, (peak + total.log()).squeeze(-1)


def assert_near_oracle(found, q, k, v, mask=None, **options):
    """The bound is the rounding of the weights, which is relative to the mean of `abs(v)`."""
    result, total = oracle(q, k, v, mask, **options)
    size = oracle(q, k, v.abs(), mask, **options)[0]
    rounding = max(torch.finfo(q.dtype).eps, 1e-5) + torch.finfo(found[0].dtype).eps
    excess = (found[0] - result).abs() - rounding * size - torch.finfo(q.dtype).tiny
    assert excess.max() <= 0, (excess.max(), torch.unravel_index(excess.argmax(), excess.shape))
    torch.testing.assert_close(found[1].double(), total, rtol=1e-5, atol=1e-4)
