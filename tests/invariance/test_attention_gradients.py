"""Attention's derivatives in the mode are right wherever torch's own are, and in more places."""

import math
import random

import pytest
import torch
from support.invariance import DEVICE, device  # noqa: F401
from support.tiny_models import build
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

import pmpp

pytestmark = [
    pytest.mark.filterwarnings("error:pmpp.batch_invariant"),
    pytest.mark.usefixtures("device"),
]
BF16 = torch.bfloat16


def _random(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def _assert_close(found, expected, tolerance=0.01):
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.double() - exact).norm() <= tolerance * exact.norm() + 1e-4


def _check(tensors, grad=None, count=3, tolerance=0.01, **options):
    """The gradients of the first `count` tensors, against fp64's. Backward follows the block."""
    ours = [x.detach().requires_grad_(at < count) for at, x in enumerate(tensors)]
    exact = [x if x.dtype == torch.bool else x.double() for x in ours]
    with pmpp.batch_invariant():
        result = attention(*ours, **options)
    grad = torch.randn_like(result) if grad is None else grad
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.autograd.grad(attention(*exact, **options), exact[:count], grad.double())
    _assert_close(torch.autograd.grad(result, ours[:count], grad), expected, tolerance)


def _left_padded(length, pads):
    mask = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    mask[:, :pads] = False
    return mask


@pytest.mark.parametrize("count", [3, 4])
def test_an_fp32_mask_is_not_rounded(count):
    length = 1024 if DEVICE == "cuda" else 400
    bias = 0.84 * torch.arange(length, device=DEVICE).float()
    mask = bias.where(_left_padded(length, 0), -math.inf)
    _check([*_random(3, 1, 4, length, 64), mask], count=count)


@pytest.mark.parametrize("hidden", [None, -math.inf], ids=["boolean", "additive"])
@pytest.mark.parametrize("shape", [(4, 64, 64), (1, 4, 64, 64), (2, 2, 77, 32)], ids=str)
def test_padded_queries_that_see_nothing(shape, hidden):
    mask = _left_padded(shape[-2], 9)
    mask = mask if hidden is None else _random(*mask.shape).where(mask, hidden)
    _check([*_random(3, *shape), mask])


@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float32], ids=str)
@pytest.mark.parametrize("penalty", [-1e4, -1e9, "lowest"])
def test_padded_queries_with_a_finite_penalty_on_every_key(dtype, penalty):
    """The gradient of `v` must follow the weights that the forward has used, in those rows too."""
    lowest = torch.finfo(dtype).min
    mask = torch.zeros(64, 64, device=DEVICE, dtype=dtype)
    mask[~_left_padded(64, 9)] = lowest if penalty == "lowest" else max(penalty, lowest)
    q, k, v, grad = _random(4, 2, 2, 64, 64, dtype=dtype)
    _check([q, k, v, mask], grad * _left_padded(64, 9).any(-1, keepdim=True))
    if DEVICE == "cuda" or abs(mask.min()) != 1e9:  # The CPU's formula sums in fp64.
        with pmpp.batch_invariant():
            result = attention(*(x.requires_grad_() for x in (q, k, v)), mask)
            identity = torch.eye(64, device=DEVICE, dtype=dtype).expand_as(v)
            weights = attention(q, k, identity, mask).detach()
        *others, of_v = torch.autograd.grad(result, (q, k, v), grad)
        assert all(x.isfinite().all() for x in others)
        if DEVICE == "cuda" or penalty != -1e9:
            _assert_close([of_v], [weights.double().mT @ grad.double()], 0.02)


def test_output_gradients_of_several_strides_in_turn():
    q, k, v = _random(2, 128, 10, 64).transpose(1, 2).split([8, 1, 1], 1)
    options = {"is_causal": True, "enable_gqa": True}
    grads = [
        _random(2, 8, 128, 64),
        _random(2, 128, 8, 64).transpose(1, 2),
        _random(2, 8, 128, 72)[..., 1:65],
        _random(1, 1, 1, 64).expand(2, 8, 128, 64),
    ]
    # Torch's own call comes first, so that any plan which it leaves behind is for other strides.
    attention(q.detach().requires_grad_(), k, v, **options).backward(grads[0])
    for grad in grads:
        _check([q, k, v], grad, **options)


@pytest.mark.parametrize("shape", [(70_000, 4, 8), (70_000, 1, 4, 8)], ids=str)
def test_a_batch_beyond_the_grid_limit(shape):
    _check(_random(3, *shape))


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(seed):
    rng = random.Random(seed)
    dtype = rng.choice([BF16, BF16, torch.float16, torch.float32])
    batch, heads, group = rng.choice([1, 3]), rng.choice([1, 2]), rng.choice([1, 4])
    queries, size = rng.choice([1, 2, 64, rng.randint(3, 200)]), rng.choice([20, 64, 128, 256])
    keys = rng.choice([max(queries, 2), queries + rng.randint(1, 100)])

    def draw(batch, heads, rows, size):
        offset = rng.choice([0, 0, 1])
        x = _random(batch, rows, heads, size + offset, dtype=dtype)[..., offset:].transpose(1, 2)
        return x.contiguous() if rng.random() < 0.3 else x

    key_batch = rng.choice([batch, 1])
    tensors = [draw(batch, heads * group, queries, size)]
    tensors += [draw(key_batch, heads, keys, n) for n in (size, rng.choice([size, 32]))]
    kind = rng.choice([None, None, torch.bool, torch.bool, dtype, torch.float32])
    if kind is not None:
        outer = [rng.choice([1, n]) for n in (batch, heads * group, queries)]
        mask = _random(*outer, keys, dtype=torch.float32)
        tensors.append(mask > -0.5 if kind == torch.bool else mask.to(kind))
    count = rng.choice([3, 4]) if kind not in (None, torch.bool) else 3
    is_causal = kind is None and queries > 1 and rng.random() < 0.6
    # Among two or three keys, the rounding of a bf16 result weighs more on the gradients.
    _check(tensors, count=count, tolerance=0.02, is_causal=is_causal, enable_gqa=True)


def _penalty(function, *tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    grads = torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in grads), tensors)


def _dual(function, *tensors):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        duals = (forward_ad.make_dual(x, x.flip(-1)) for x in tensors)
        return [forward_ad.unpack_dual(function(*duals)).tangent]


def _of_loss(transform):
    return lambda f, *tensors: [transform(lambda *x: f(*x).square().sum())(*tensors)]


WAYS = {
    "penalty": _penalty,
    "dual": _dual,
    "jvp": lambda f, q, *others: torch.func.jvp(lambda q: f(q, *others), (q,), (q.flip(-1),)),
    "grad": _of_loss(torch.func.grad),
    "jacrev": _of_loss(torch.func.jacrev),
    "hessian": _of_loss(torch.func.hessian),
    "jacrev twice": _of_loss(lambda f: torch.func.jacrev(torch.func.jacrev(f))),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_differentiation(way):
    def function(q, k, v, mask):
        return attention(q, k, v, mask, enable_gqa=True)

    shapes = (1, 2, 3, 8), (1, 1, 5, 8), (1, 1, 5, 8), (3, 5)
    tensors = [_random(*shape, dtype=torch.float32) for shape in shapes]
    with sdpa_kernel(SDPBackend.MATH):
        expected = WAYS[way](function, *(x.double() for x in tensors))
    with pmpp.batch_invariant(), sdpa_kernel(SDPBackend.MATH):
        found = WAYS[way](function, *tensors)
    _assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    def function(q, k, v, mask):
        return attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2).sin()

    tensors = [_random(2, 40, n, 64).transpose(1, 2).requires_grad_() for n in (4, 2, 2)]
    backend, mask = "inductor" if DEVICE == "cuda" else "aot_eager", _left_padded(40, 9)
    with pmpp.batch_invariant():
        result = torch.compile(function, backend=backend, dynamic=dynamic)(*tensors, mask)
    exact = function(*(x.double() for x in tensors), mask)
    found, expected = (torch.autograd.grad(x.sum(), tensors) for x in (result, exact))
    _assert_close(found, [x.double() for x in expected], 0.02)


def test_a_left_padded_llama():
    model = build("llama", BF16, DEVICE).train()
    tokens = torch.randint(model.config.vocab_size, (3, 64), device=DEVICE)
    mask = torch.arange(64, device=DEVICE) >= torch.tensor([[0], [9], [40]], device=DEVICE)

    def gradients(model):
        logits = model(tokens, attention_mask=mask.long()).logits
        return torch.autograd.grad(logits[mask].float().square().mean(), [*model.parameters()])

    with pmpp.batch_invariant():
        found = gradients(model)
    _assert_close(found, [x.double() for x in gradients(model.float())], 0.1)
