"""Random cases of attention's gradients, with random packings, holes and windows, against fp64."""

import math

import torch
from support import assert_same_bits
from support.attention_backward import (
    TENSORS,
    assert_gradients_close,
    backward_call,
    exact_gradients,
)
from support.matmul import DTYPES, normal

from trust import calls
from trust.cases import Layout
from trust.trial import Trial

#: The most batches, key heads, heads in a group, queries and keys.
_SMALL = (2, 2, 2, 40, 70)
_ON_GPU = (
    _SMALL,
    (2, 2, 4, 300, 300),
    (1, 1, 4, 700, 700),
    (1, 2, 2, 5, 1500),
    (12, 6, 2, 260, 260),
)
_MASK, _EXTENTS, _CU_SEQLENS_Q, _CU_SEQLENS_K, _SEQUSED_K = 6, 7, 9, 10, 11


def _packing(rng, batches, queries, keys):
    """Cumulative lengths of queries and keys. Sequences may be empty, and queries left over."""
    cuts, of_queries, of_keys = rng.randint(0, 4), [0], [0]
    for batch in range(batches):
        for ends, length in (of_queries, queries), (of_keys, keys):
            inner = sorted(rng.randint(0, length) for _ in range(cuts))
            ends += [batch * length + end for end in (*inner, length)]
    if cuts and rng.random() < 0.3:
        of_queries[-1] = of_queries[-2]
    return of_queries, of_keys


def _draw(draws, needs_bias=False):
    limits = draws.choice(_ON_GPU) if draws.on_gpu else _SMALL
    batches, key_heads, group = (draws.randint(1, most) for most in limits[:3])
    queries, keys = (draws.size(most) or 1 for most in limits[3:])
    dtype = draws.choice(draws.usable(DTYPES))
    dtype = torch.bfloat16 if (draws.backend, dtype) == ("cuda", torch.float32) else dtype
    size = draws.choice([64, 128, 8 * draws.randint(1, 32)])
    value_size = size if draws.chance(0.8) else 8 * draws.randint(1, 32)
    rows, key_rows = [batches, key_heads * group, queries], [batches, key_heads, keys]
    grad, q, k, v = (
        draws.input(shape, dtype, draws.choice([None, [3, 1, 2, 0], [3, 2, 1, 0]]))
        for shape in (
            [*rows, value_size],
            [*rows, size],
            [*key_rows, size],
            [*key_rows, value_size],
        )
    )
    results = draws.layout([*rows, value_size], dtype), draws.layout(rows, torch.float32)
    inputs, given = [grad, *results, q, k, v, *[None] * len(TENSORS)], {}

    def give(position, values):
        inputs[position] = draws.layout([len(values)], draws.choice([torch.int32, torch.int64]))
        given[position] = values

    band = {"is_causal": draws.chance(0.5), "lower_right": draws.chance(0.5)}
    for side in "window_left", "window_right":
        band[side] = draws.own.randrange(keys) if draws.chance(0.25) else -1
    kinds = [] if needs_bias else [None, "packed", "packed", torch.bool]
    kind = draws.choice([*kinds, dtype, torch.float32])
    if draws.backend == "cuda" and kind == torch.float32 and max(size, value_size) > 128:
        kind = dtype
    if kind == "packed":
        for position, ends in zip(
            (_CU_SEQLENS_Q, _CU_SEQLENS_K), _packing(draws.own, batches, queries, keys), strict=True
        ):
            give(position, ends)
    elif draws.chance(0.2):
        give(_SEQUSED_K, [draws.own.randint(0, keys) for _ in range(batches)])
    if isinstance(kind, torch.dtype):
        mask = inputs[_MASK] = draws.input([*draws.thinned(rows, 0.5), keys], kind)._replace(
            negated=False
        )
        used = inputs[_SEQUSED_K] and inputs[_SEQUSED_K].meta()
        extents = torch.ops.pmpp._mask_extents(
            mask.meta().expand(-1, -1, queries, -1), used, **band
        )
        inputs[_EXTENTS] = Layout.of(extents)
    options = {"scale": size**-0.5, "softcap": 2.0 * draws.chance(0.2), **band}
    return {"inputs": tuple(inputs), "out": None, "options": options, "given": given}


def _values(case, count, dtype):
    """A mask has runs of one length. One in fp32 hides keys too, unless the others are fp32."""
    run = 3 ** (case.seed % 7)
    is_shown = (torch.rand(count // run + 1) < 0.7).repeat_interleave(run)[:count]
    if not dtype.is_floating_point:
        return is_shown.to(dtype)
    values = normal(count, dtype=dtype, device="cpu")
    return values if dtype == case.inputs[0].dtype else values.where(is_shown, -math.inf)


def _arguments(case, inputs):
    return {**dict(zip(TENSORS, inputs[6:], strict=True)), **case.options}


def _derive(case, *inputs):
    right = backward_call(inputs[0], *inputs[3:6], **_arguments(case, inputs))[0]
    for position in 1, 2, _EXTENTS:
        if inputs[position] is not None:
            inputs[position].copy_(right[position])


def _exact(case, inputs):
    saved = None if case.backend == "torch" else inputs[1]  # The formula computes it anew.
    return exact_gradients(inputs[0], *inputs[3:6], saved, **_arguments(case, inputs))


def _judge(case, results, *inputs):
    grad, result = inputs[:2]
    *found, delta = (each.to(grad.device) for each in results)
    assert_gradients_close(found, _exact(case, inputs), grad.dtype)
    terms = grad.double() * result
    slack = 4 * torch.finfo(grad.dtype).eps * (terms.square().sum(-1).sqrt() + 1) + 1e-4
    assert ((delta - terms.sum(-1)).abs() <= slack).all()


def _judge_mask(case, result, *inputs):
    grad, exact = inputs[0], _exact(case, inputs)[3]
    assert result.dtype == inputs[_MASK].dtype
    slack = max(4 * torch.finfo(grad.dtype).eps, 1e-4) * max(exact.abs().max(), 1)
    assert (result.to(grad.device) - exact).abs().max() <= slack


def _repeats(case, memory, results, device):
    """Two more runs have the same bits. They are planned for the real card, unlike some cases."""
    first, second = (calls.run(case, memory, device) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_same_bits(*pair)


TRIALS = {
    "_attention_backward": Trial(_draw, _judge, _values, _repeats, _derive),
    "_attention_mask_gradient": Trial(
        lambda draws: _draw(draws, True), _judge_mask, _values, derive=_derive
    ),
}
