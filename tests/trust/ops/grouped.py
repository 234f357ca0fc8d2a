"""Random cases of the grouped and gated products, each group of which is judged as a matmul."""

import random
from dataclasses import replace

import torch
from support import assert_same_bits
from support.grouped import spans
from support.matmul import ACTIVATIONS, DTYPES

from pmpp.ops.matmul.activations import STEPWISE
from trust import calls
from trust.cases import Layout
from trust.ops import matmul
from trust.trial import Bounds, Trial

#: The most groups, M, N and K.
_SMALL = (6, 200, 140, 200)
_LONG = (3, 40, 32, 5000), (3, 40, 80, 5000)
_ON_GPU = (_SMALL, _SMALL, (9, 900, 400, 400), (600, 700, 40, 70), *_LONG)


def _sizes(draws):
    groups, *limits = draws.choice(_ON_GPU) if draws.on_gpu else _SMALL
    return draws.randint(1, groups), *map(draws.size, limits)


def _weights(draws, shape, dtype):
    """Mostly whole matrices, in either order."""
    usual = list(range(len(shape)))[::-1]
    order = draws.choice([usual, usual[1::-1] + usual[2:]]) if draws.chance(0.8) else None
    return draws.input(shape, dtype, order)


def _fields(draws, inputs, position, groups, rows, kinds=("whole", "real", "real")):
    """Adds the offsets. They may leave rows out, and on a GPU they may be out of order or range."""
    fields = {
        "values": draws.own.choice(kinds),
        "tf32": inputs[0].dtype == torch.float32 and draws.chance(0.25),
    }
    if groups is None:
        return {**fields, "inputs": (*inputs, None)}
    own = draws.own
    cuts = [own.randint(0, rows) for _ in range(own.choice([groups, groups, 2]))]
    ends = sorted(own.choice(cuts) for _ in range(groups))
    ends[-1] = own.choice([rows, rows, ends[-1]])
    if draws.on_gpu and own.random() < 0.1:
        ends[own.randrange(groups)] = own.choice([-5, own.randint(0, rows), rows + 9, 2**31 - 1])
    offsets = Layout((groups,), torch.int32, (draws.choice([1, 1, 1, 3]),), draws.choice([0, 0, 1]))
    inputs = (*inputs[:position], offsets, *inputs[position:])
    return {**fields, "inputs": inputs, "given": {position: ends}}


def _draw_grouped(draws):
    dtype, (groups, m, n, k) = draws.choice(draws.usable(DTYPES)), _sizes(draws)
    a, b = draws.input([m, k], dtype), _weights(draws, [groups, k, n], dtype)
    plain = draws.chance(0.5)
    bias = None if plain else draws.input([groups, n], draws.choice([dtype, torch.float32]))
    options = {
        "activation": None if plain else draws.choice(list(ACTIVATIONS)),
        "out_dtype": draws.choice([None, None, None, torch.float32]),
    }
    fields = _fields(draws, (a, b, bias), 2, groups, m, ("whole", "real", "real", "special"))
    return {**fields, "out": draws.out([m, n], options["out_dtype"] or dtype), "options": options}


def _draw_gated(draws):
    dtype, (groups, m, n, k) = draws.choice(draws.usable(DTYPES)), _sizes(draws)
    if draws.chance(0.5):
        rows, shape = [m], [groups, k, n]
    else:
        groups, rows, shape = None, [*draws.choices([1, 2], k=draws.choice([0, 0, 2])), m], [k, n]
    a, gate = draws.input([*rows, k], dtype), _weights(draws, shape, dtype)
    up = gate if draws.chance(0.8) else _weights(draws, shape, dtype)
    fields = {
        **_fields(draws, (a, gate, up), 3, groups, m),
        "out": draws.out([*rows, n], dtype),
        "options": {"activation": draws.choice(["silu", *ACTIVATIONS])},
    }
    return matmul.sometimes_stepwise(draws, fields) if groups is None else fields


def _draw_over_k(draws):
    dtype, (groups, k, m, n) = draws.choice(draws.usable(DTYPES)), _sizes(draws)
    inputs = draws.input([m, k], dtype), draws.input([k, min(n, 400)], dtype)
    options = {"out_dtype": draws.choice([None, torch.float32])}
    return {**_fields(draws, inputs, 2, groups, k), "out": None, "options": options}


def _bounds(case, a, b, offsets, bias=None, activation=None):
    if offsets is None:
        return matmul.bounds(case, a, b, activation=activation)
    exact, slack = a.new_zeros((2, len(a), b.shape[-1]), dtype=torch.float64)
    for group, span in enumerate(spans(offsets, len(a))):
        if span.stop > span.start:
            own = None if bias is None else bias[group]
            exact[span], slack[span] = matmul.bounds(case, a[span], b[group], own, None, activation)
    return Bounds(exact, slack)


def _judge_grouped(case, result, a, b, offsets, bias):
    expected = _bounds(case, a, b, offsets, bias, case.options["activation"])
    expected.check(result, case.options["out_dtype"] or a.dtype)


def _judge_gated(case, result, a, gate, up, offsets):
    x, x_slack = _bounds(case, a, gate, offsets, None, case.options["activation"])
    rounding = "_identity" if case.options["activation"] in STEPWISE else None
    y, y_slack = _bounds(case, a, up, offsets, None, rounding)
    slack = (x.abs() + x_slack) * (y.abs() + y_slack) * (1 + 2**-23) - (x * y).abs()
    Bounds(x * y, slack).check(result, a.dtype)


def _judge_with_sums(case, results, a, gate, up, offsets):
    _judge_gated(case, results[0], a, gate, up, offsets)
    for sums, weights in zip(results[1:], (gate, up), strict=True):
        _bounds(case, a, weights, offsets).check(sums, a.dtype)


def _judge_over_k(case, result, a, b, offsets):
    each = [matmul.bounds(case, a[:, span], b[span]) for span in spans(offsets, len(b))]
    expected = Bounds(*map(torch.stack, zip(*each, strict=True)))
    expected.check(result, case.options["out_dtype"] or a.dtype)


def _promises(case, memory, result, device):
    """A group has the bits of the CUDA back end's matmul, where the back ends promise to agree."""
    (a, b, offsets, bias), _ = memory.place(device)
    is_plain = bias is None and not case.options["activation"] and a.dtype != torch.float32
    if case.backend == "cuda" or is_plain:
        group, span = random.Random(case.seed).choice([*enumerate(spans(offsets, len(a)))])
        tensors = a[span], b[group], None if bias is None else bias[group]
        dense = replace(case, op="matmul", backend="cuda")
        assert_same_bits(result[span], calls.call(dense, tensors, None))


TRIALS = {
    "grouped_matmul": Trial(_draw_grouped, _judge_grouped, matmul.values, _promises),
    "_grouped_over_k": Trial(_draw_over_k, _judge_over_k, matmul.values),
    "gated_matmul": Trial(_draw_gated, _judge_gated, matmul.values),
    "_gated_matmul_with_sums": Trial(
        lambda draws: {**_draw_gated(draws), "out": None}, _judge_with_sums, matmul.values
    ),
}
