"""The routes in C++ give what the routes in Python give, which define them."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits
from torch.nn import functional

import pmpp
from pmpp.invariance import dispatch

pytestmark = pytest.mark.gpu


def _calls(rng, draw):
    """By name, a function and its arguments. Sizes of one and odd layouts are frequent."""
    b, m, n, k = (rng.choice([1, 2, 8, 33, 64, 200]) for _ in range(4))
    dim, keeps, size = rng.randrange(-3, 3), rng.random() < 0.5, rng.choice([8, 20, 64])
    mask = rng.choice([None, draw(m, n) > 0, draw(b, 1, 1, n), draw(m, n).float()])
    options = {"is_causal": mask is None and keeps, "scale": rng.choice([None, 0.3, -1.0])}

    def attention(*tensors):
        return functional.scaled_dot_product_attention(*tensors, mask, enable_gqa=True, **options)

    return {
        "mm": (torch.mm, draw(m, k), draw(k, n)),
        "bmm": (torch.bmm, draw(b, m, 1), draw(b, 1, n)),
        "addmm": (torch.addmm, draw(*rng.choice([(n,), (n,), (m, n)])), draw(m, k), draw(k, n)),
        "linear": (functional.linear, draw(b, m, k), draw(n, k), *[draw(n)] * keeps),
        "matmul": (torch.matmul, draw(b, m, k), draw(*rng.choice([(), (), (b,), (1,)]), k, n)),
        "attention": (attention, draw(b, 4, m, size), draw(b, 2, n, size), draw(b, 2, n, size)),
        "layer_norm": (
            lambda x, *w: functional.layer_norm(x, [k], *w),
            draw(m, k),
            draw(k),
            draw(k),
        ),
        "rms_norm": (lambda x: functional.rms_norm(x[m // 2 :], [k]), draw(m, k)),
        "sum": (lambda x: x.sum(dim, keeps), draw(b, m, k)),
        "mean": (lambda x: x.mean(dim, keeps), draw(b, m, k)),
        "softmax": (lambda x: x.softmax(dim, torch.float32 if keeps else None), draw(b, m, k)),
        "log_softmax": (lambda x: x.log_softmax(dim), draw(b, m, k)),
    }


def _run(function, tensors):
    """The result, and whether a route in Python was entered."""
    entered = []
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code is dispatch.eager.__code__))
    try:
        return function(*tensors), any(entered)
    finally:
        sys.setprofile(None)


def _in_python(function, tensors):
    """While another thread is outside the mode, all routes are those in Python."""
    with ThreadPoolExecutor(1) as other:
        block = other.submit(pmpp.batch_invariant, False).result()
        other.submit(block.__enter__).result()
        try:
            return _run(function, tensors)
        finally:
            other.submit(block.__exit__).result()


@pytest.mark.parametrize("name", _calls(random.Random(), lambda *shape: torch.empty(1)))
def test_they_agree(name):
    stayed_in_cpp = 0
    with pmpp.batch_invariant():
        torch.ones(2, 2, device="cuda").sum(0)  # Starts the routes in C++.
        for seed in range(24):
            rng = random.Random(seed)
            dtype = rng.choice([torch.float16, torch.bfloat16] + [torch.float32] * (seed % 2))

            def draw(*shape, rng=rng, dtype=dtype):
                x = torch.randn(shape, device="cuda", dtype=dtype)
                return x.mT.contiguous().mT if x.dim() > 1 and rng.random() < 0.3 else x

            function, *tensors = _calls(rng, draw)[name]
            tensors[0].requires_grad_(seed % 4 == 3)
            expected, was_python = _in_python(function, tensors)
            found, is_python = _run(function, tensors)
            assert was_python and found.requires_grad == expected.requires_grad
            assert_same_bits(found, expected)
            steps = zip(found.shape, found.stride(), expected.stride(), strict=True)
            assert all(size == 1 or ours == theirs for size, ours, theirs in steps)
            stayed_in_cpp += not is_python
    assert stayed_in_cpp >= 3
