"""matmul's random cases, against fp64 and the bits that docs/numerics.md promises."""

import math
import random
from dataclasses import replace

import numpy as np
import torch
from support import assert_same_bits
from support import matmul as matmul_support

from pmpp.ops.matmul.activations import STEPWISE, stepwise
from trust import calls
from trust.trial import Bounds, Trial, with_specials

#: The most M, N and K of each kind of product, and its share of the cases on a GPU.
_KINDS = {
    "small": ((140, 140, 300), 42),
    "medium": ((500, 500, 700), 18),
    "deep": ((80, 80, 8000), 9),
    "few rows": ((40, 2500, 1200), 8),
    "tiny": ((8, 8, 3000), 8),
    "large": ((900, 900, 500), 5),
    "long": ((20, 12, 400_000), 3),
    "round": ((10, 10, 1200), 7),
}


def _draw(draws):
    dtype = draws.choice(matmul_support.DTYPES)
    shares = [share for _, share in _KINDS.values()]
    (kind,) = draws.choices(list(_KINDS), shares) if draws.on_gpu else ["small"]
    m, n, k = map(draws.size, _KINDS[kind][0])
    if kind == "large":  # It fills the card. Rows in whole eights can be skewed, and not packed.
        m, n = 1024 + m + -m % draws.choice([1, 1024, 1024]), 1024 + n
    if kind == "round":  # As in a weight's gradient, whose transposed operands need whole tiles.
        m, n = 64 * m, 64 * n
    batch = draws.choices(
        [1, 2, 3], k=draws.choice([0, 0, 1, 2, 3] if kind in ("small", "tiny") else [0, 0, 1])
    )
    batch = [] if kind in ("large", "long") else batch
    a_shape = [*draws.thinned(batch, 0.2), m, k] if draws.chance(0.95) else [k]
    b_shape = [*draws.thinned(batch, 0.2)[draws.choice([0, 0, 1, 3]) :], k, n]
    a, b = draws.input(a_shape, dtype), draws.input(b_shape if draws.chance(0.95) else [k], dtype)
    shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]

    def addend(probability, usual):
        if not draws.chance(probability):
            return None
        own = usual if draws.chance(0.75) else draws.thinned(shape, 0.4)
        return draws.input(own, draws.choice([dtype, dtype, torch.float32]))

    plain = draws.chance(0.35)
    bias, residual = (None, None) if plain else (addend(0.6, shape[-1:]), addend(0.4, shape))
    options = {
        "activation": None if plain else draws.choice([None, *matmul_support.ACTIVATIONS]),
        "out_dtype": draws.choice([None, None, dtype, torch.float32]),
        "batch_invariant": draws.chance(0.3 if kind == "deep" else 0.9),
    }
    out = draws.out(shape, options["out_dtype"] or dtype)
    if out and residual and draws.chance(0.4):
        residual, out = out, 3
    fields = {
        "inputs": (a, b, bias, residual),
        "out": out,
        "options": options,
        "values": draws.own.choice(["whole", "whole", "real", "real", "real", "special"]),
        "tf32": dtype == torch.float32 and draws.chance(0.25),
    }
    return fields if plain else sometimes_stepwise(draws, fields)


def sometimes_stepwise(draws, fields):
    """Triton has no kernels of its own for the stepwise activations."""
    options = fields["options"]
    if fields["inputs"][0].dtype.itemsize == 2 and draws.backend != "triton" and draws.chance(0.25):
        options["activation"] = stepwise(options["activation"])
    return fields


def _draw_activated(draws):
    """As training calls it: 16-bit matrices, and a K that is not empty."""
    dtype = draws.choice(matmul_support.DTYPES[:2])
    limits, _ = _KINDS[draws.choice(["small", "medium", "deep"]) if draws.on_gpu else "small"]
    m, n, k = (max(draws.size(most), 1) for most in limits)
    bias = draws.input([n], dtype) if draws.chance(0.7) else None
    return {
        "inputs": (draws.input([m, k], dtype), draws.input([k, n], dtype), bias),
        "out": None,
        "options": {"activation": draws.choice(list(matmul_support.ACTIVATIONS)[1:])},
        "values": draws.own.choice(["whole", "real"]),
    }


def _draw_joined(draws):
    """Mostly as the compiler calls it: 16-bit weights that are contiguous along K."""
    dtype = draws.choice(draws.usable(matmul_support.DTYPES[:2]))
    limits, _ = _KINDS[draws.choice(["small", "medium", "few rows"]) if draws.on_gpu else "small"]
    m, k = max(draws.size(limits[0]), 1), draws.size(limits[2])
    widths = [draws.size(limits[1]) for _ in range(draws.choice([2, 3, 3]))]
    weights = [draws.input([k, n], dtype, [0, 1] if draws.chance(0.9) else None) for n in widths]
    kinds = [dtype, dtype, torch.float32]
    biases = [draws.input([n], draws.choice(kinds)) if draws.chance(0.5) else None for n in widths]
    absent = [None] * (3 - len(widths))
    return {
        "inputs": (draws.input([m, k], dtype), *weights, *absent, *biases, *absent),
        "out": None,
        "values": draws.own.choice(["whole", "real"]),
    }


def values(case, count, dtype):
    if case.values == "whole":
        return matmul_support.integers(count, dtype=dtype, device="cpu")
    # Each special value takes over a row or a column of the product, so there are few.
    drawn = matmul_support.normal(count, dtype=dtype, device="cpu")
    return with_specials(case, drawn, share=2 / (count + 8))


def _error_per_unit(case, a):
    """The error allowed in the fp32 sum, over the sum of its terms' magnitudes."""
    if case.values == "whole":
        return 0  # Every partial sum is exact.
    if case.tf32:
        return 2**-10 + 2**-16  # Each factor is rounded to 11 bits.
    # Rounding errors are a random walk, which stays under 16 units. Tensor cores truncate, so on
    # 16-bit operands, where nothing makes up for that, theirs drift with K.
    drift = 0 if a.dtype == torch.float32 else 2 * math.sqrt(a.shape[-1])
    return (16 + drift) * 2**-24


def bounds(case, a, b, bias=None, residual=None, activation=None):
    """The fp64 result, and the error that a sum in fp32 may have."""
    sizes = [
        None if x is None else x.double().abs().nan_to_num(0, 0) for x in (a, b, bias, residual)
    ]
    magnitude = matmul_support.oracle(*sizes)
    slack = _error_per_unit(case, a) * magnitude
    if a.dtype != torch.float32 and case.values != "whole":
        # Each term may lose a quarter unit of the running sum. With terms of one sign, all do.
        total = matmul_support.oracle(*(x.double().nan_to_num(0, 0, 0) for x in (a, b)))
        slack = slack + a.shape[-1] * 2**-25 * total.abs()
        # Chunks bound the drift however long K is, as docs/numerics.md promises.
        promised = 1e-4 if b.dim() == 1 or b.shape[-1] <= 256 else 1e-3
        slack = torch.minimum(slack, promised * magnitude)
    if activation in STEPWISE:
        slack = _rounded_twice(slack, matmul_support.oracle(a, b, bias), a.dtype)
        activation = STEPWISE[activation]
    if activation not in (None, "relu"):
        slack = _through_a_curve(slack, matmul_support.oracle(a, b, bias))
    return Bounds(matmul_support.oracle(a, b, bias, residual, activation), slack)


def _rounded_twice(slack, argument, dtype):
    """A stepwise activation rounds its argument, which may overflow, and a result no larger."""
    size, limits = argument.abs().nan_to_num(0, 0) + slack, torch.finfo(dtype)
    slack = slack + 1.01 * limits.eps * (size + limits.smallest_normal)
    return torch.where(size > limits.max, math.inf, slack)


def _through_a_curve(slack, argument):
    """The activations' slope is under 1.13, and their approximations are good to a few units.

    At an infinite argument even torch's own devices disagree, so any result is allowed there.
    """
    return 1.13 * slack + 2e-6 * (1 + argument.abs().nan_to_num(0, math.inf))


def _judge(case, result, a, b, bias=None, residual=None):
    expected = bounds(case, a, b, bias, residual, case.options.get("activation"))
    expected.check(result, case.options.get("out_dtype") or a.dtype)


def _judge_activated(case, results, a, b, bias):
    sums, activated = results
    bounds(case, a, b, bias).check(sums, a.dtype)
    exact = matmul_support.ACTIVATIONS[case.options["activation"]](sums.double())
    Bounds(exact, _through_a_curve(0, sums.double())).check(activated, a.dtype)


def _judge_joined(case, results, a, *others):
    for result, b, bias in zip(results, others[:3], others[3:], strict=True):
        if b is None:
            assert result.shape == (0,)
        else:
            bounds(case, a, b, bias).check(result, a.dtype)


def _joined_promises(case, memory, results, device):
    """Each product has the bits that it has alone."""
    (a, *others), _ = memory.place(device)
    for result, b, bias in zip(results, others[:3], others[3:], strict=True):
        if b is not None:
            assert_same_bits(result, calls.call(replace(case, op="matmul"), (a, b, bias), None))


def promises(case, memory, result, device):
    """The same bits on each run, in each back end and in any batch."""
    if not case.options["batch_invariant"]:
        assert_same_bits(calls.run(case, memory, device), result)
        return
    (a, b, *addends), out = memory.place(device)
    plain = case.inputs[2:] == (None, None) and not case.options["activation"]
    if case.backend == "triton" and a.dtype != torch.float32 and plain:
        assert_same_bits(result, calls.call(replace(case, backend="cuda"), (a, b), None))
    if min(a.dim(), b.dim()) < 2 or a.shape[-2] < 2:
        return
    # Another layout would cost Triton another compilation, so it only loses some rows.
    m = a.shape[-2]
    rows = slice(*sorted(random.Random(case.seed).sample(range(m + 1), 2)))
    rows = slice(16, None) if case.backend == "triton" else rows

    def cut(x):
        return x if x is None or x.dim() < 2 or x.shape[-2] != m else x[..., rows, :]

    tensors, out = [cut(a), b, *map(cut, addends)], cut(out)
    if case.backend != "triton":
        tensors, out = [x if x is None else x.contiguous() for x in tensors], None
    assert_same_bits(cut(result), calls.call(case, tensors, out))


TRIALS = {
    "matmul": Trial(_draw, _judge, values, promises),
    "_matmul_activated": Trial(_draw_activated, _judge_activated, values),
    "_joined_matmul": Trial(_draw_joined, _judge_joined, values, _joined_promises),
}
