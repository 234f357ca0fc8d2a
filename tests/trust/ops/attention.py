"""Random cases of attention, against fp64 and for one query alone, and of its mask scan."""

import math
import random
from dataclasses import replace

import torch
from support import assert_same_bits
from support.attention import additive, assert_near_oracle
from support.matmul import DTYPES, normal

from trust import calls
from trust.trial import Trial

#: The most batches, key heads, heads in a group, queries and keys.
_SMALL = (2, 2, 2, 40, 70)
_ON_GPU = (
    _SMALL,
    (3, 3, 8, 200, 300),
    (2, 1, 4, 3, 3000),
    (2, 1, 8, 1, 6000),
    (1, 1, 1, 500, 1400),
    (20, 6, 2, 300, 300),
)


def _draw(draws):
    limits = draws.choice(_ON_GPU) if draws.on_gpu else _SMALL
    batches, key_heads, group = (draws.randint(1, most) for most in limits[:3])
    rows, keys = [batches, key_heads * group, draws.size(limits[3])], draws.size(limits[4]) or 1
    dtype = draws.choice(draws.usable(DTYPES))
    dtype = torch.bfloat16 if (draws.backend, dtype) == ("cuda", torch.float32) else dtype
    size = draws.choice([64, 128, 8 * draws.randint(1, 32)])
    value_size = size if draws.chance(0.8) else 8 * draws.randint(1, 32)
    shapes = [*rows, size], *([batches, key_heads, keys, n] for n in (size, value_size))
    inputs = [
        draws.input(x, dtype, draws.choice([None, [3, 1, 2, 0], [3, 2, 1, 0]])) for x in shapes
    ]
    mask = None
    if mask_dtype := draws.choice([None, torch.bool, torch.bool, dtype, torch.float32]):
        mask = draws.input([*draws.thinned(rows, 0.5), keys], mask_dtype)
        # Negated, the -inf that hides a key would be +inf, for which no result is defined.
        mask = mask._replace(negated=mask.negated and mask_dtype == dtype)
    options = {"scale": size**-0.5, "is_causal": draws.chance(0.4), "widen": draws.chance(0.5)}
    return {"inputs": (*inputs, mask), "out": None, "options": options}


def _values(case, count, dtype):
    """A mask has runs of one length. One in fp32 hides keys too, unless the others are fp32."""
    is_shown = (torch.rand(count // (run := 3 ** (case.seed % 7)) + 1) < 0.7)[
        torch.arange(count) // run
    ]
    if dtype == torch.bool:
        return is_shown
    values = normal(count, dtype=dtype, device="cpu")
    return values if dtype == case.inputs[0].dtype else values.where(is_shown, -math.inf)


def _judge(case, results, q, k, v, mask):
    assert results[0].dtype == (torch.float32 if case.options["widen"] else q.dtype)
    if q.numel():
        results = [each.to(q.device) for each in results]
        assert_near_oracle(results, q, k, v, mask, is_causal=case.options["is_causal"])


def _promises(case, memory, results, device):
    """With no mask, a query has the same bits alone, given the keys that it saw."""
    (q, k, v, mask), _ = memory.place(device)
    if mask is None and q.numel():
        row = random.Random(case.seed).randrange(q.shape[2])
        end = row + 1 if case.options["is_causal"] else k.shape[2]
        alone = replace(case, options={**case.options, "is_causal": False})
        found = calls.call(alone, [q[-1:, :, row, None], k[-1:, :, :end], v[-1:, :, :end]], None)
        assert_same_bits(found[0], results[0][-1:, :, row, None])


def _draw_mask(draws):
    shape = [draws.randint(1, 3), draws.randint(1, 3), draws.size(20), draws.size(700)]
    mask = draws.input(shape[draws.randrange(4) :], draws.choice([torch.bool, *DTYPES]))
    return {"inputs": (mask._replace(negated=False),), "out": None}


def _mask_values(case, count, dtype):
    is_shown = _values(case, count, torch.bool)
    if dtype == torch.bool:
        return is_shown
    shown = normal(count, dtype=dtype, device="cpu") * (case.seed % 3 == 0)
    return shown.where(is_shown, random.Random(case.seed).choice([-math.inf, -1e4]))


def _judge_extents(case, result, mask):
    """Each row's visible keys, in plain Python. The rest has the bits of the op's formula."""
    if not mask.numel():
        return assert_same_bits(result, torch.empty(0, dtype=torch.int32))
    assert_same_bits(result, torch.ops.pmpp._mask_extents(mask, backend="torch").cpu())
    distinct = mask[tuple(slice(None if step else 1) for step in mask.stride()[:-1])]
    rows = distinct if mask.dtype != torch.bool else additive(distinct, torch.float32)
    for index, row in enumerate(rows.reshape(-1, mask.shape[-1]).tolist()):
        threshold = max(row) - 8192
        seen = [key for key, bias in enumerate(row) if bias > threshold]
        low, high, _, is_interval = result[4 * index :][:4].tolist()
        assert (low, high) == ((seen[0], seen[-1] + 1) if seen else (2**31 - 1, 0))
        assert is_interval == (not any(row[low:high]))


TRIALS = {
    "_attention": Trial(_draw, _judge, _values, _promises),
    "_mask_extents": Trial(_draw_mask, _judge_extents, _mask_values),
}
