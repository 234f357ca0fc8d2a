"""Random cases of attention, against fp64 and for one query alone, and of its mask scan."""

import itertools
import math
import random
from dataclasses import replace

import torch
from support import assert_same_bits
from support.attention import additive, assert_near_oracle, band
from support.matmul import DTYPES, normal

from pmpp.problems.attention import INDICES
from trust import calls
from trust.trial import Trial

#: The most batches, key heads, heads in a group, queries and keys.
_SMALL = (2, 2, 2, 40, 70)
_ON_GPU = (
    _SMALL,
    (2, 1, 4, 2, 300),
    (2, 1, 8, 1, 500),
    (3, 3, 8, 200, 300),
    (2, 1, 4, 3, 3000),
    (2, 1, 8, 1, 6000),
    (1, 1, 1, 500, 1400),
    (20, 6, 2, 300, 300),
)


#: The op's tensors after `q`, `k` and `v`, which have positions from 3 on.
_OPTIONAL = ("mask", "extents", "sinks", *INDICES)


def _draw_band(draws, keys):
    sides = ("window_left", 0.3), ("window_right", 0.15)
    windows = {name: draws.own.randrange(keys + 1) if draws.chance(p) else -1 for name, p in sides}
    return {"is_causal": draws.chance(0.4), "lower_right": draws.chance(0.5), **windows}


def _cuts(draws, count, low, high):
    """The bounds of `count` sequences that start at `low`. Some are empty. Most reach `high`."""
    cuts = sorted(draws.own.randint(low, high) for _ in range(count))
    return [low, *cuts[:-1], high if draws.own.random() < 0.7 else cuts[-1]]


def _draw_indices(draws, batches, queries, keys):
    """The contents of index tensors by name, and the first and third sizes of `k` and `v`."""
    form = draws.choice(["rows", "rows", "rows", "used", "packed", "paged", "packed pages"])
    own, count, indices = draws.own, batches, {}
    if "packed" in form:
        count = draws.choice([1, 3, 20])
        indices["cu_seqlens_q"] = _cuts(draws, count, 0, queries)
    if form == "packed":
        indices["cu_seqlens_k"] = _cuts(draws, count, own.randrange(keys), keys)
    elif form != "rows":
        indices["seqused_k"] = [own.randint(0, keys) for _ in range(count)]
    if "page" not in form:
        return indices, (1 if form == "packed" else batches, keys)
    page_size = draws.choice([1, 7, 16, 256])
    pages = -(-keys // page_size)
    order = own.sample(range(pages), pages) if own.random() < 0.7 else range(pages)
    indices["block_table"] = [[*order[at % pages :], *order[: at % pages]] for at in range(count)]
    return indices, (pages, page_size)


def _draw(draws):
    limits = draws.choice(_ON_GPU) if draws.on_gpu else _SMALL
    batches, key_heads, group = (draws.randint(1, most) for most in limits[:3])
    queries, keys = draws.size(limits[3]), draws.size(limits[4]) or 1
    indices, (key_batches, key_rows) = _draw_indices(draws, batches, queries, keys)
    rows = [1 if "cu_seqlens_q" in indices else batches, key_heads * group, queries]
    dtype = draws.choice(draws.usable(DTYPES))
    if (draws.backend, dtype) == ("cuda", torch.float32):
        dtype = draws.choice([torch.float16, torch.bfloat16])
    size = draws.choice([64, 128, 8 * draws.randint(1, 32), 8 * draws.randint(17, 48)])
    value_size = size if draws.chance(0.8) else 8 * draws.randint(1, 64)
    shapes = [*rows, size], *([key_batches, key_heads, key_rows, n] for n in (size, value_size))
    inputs = [
        draws.input(x, dtype, draws.choice([None, [3, 1, 2, 0], [3, 2, 1, 0]])) for x in shapes
    ]
    others = dict.fromkeys(_OPTIONAL)
    mask_dtype = draws.choice([None, torch.bool, torch.bool, dtype, torch.float32])
    if mask_dtype and set(indices) <= {"seqused_k"}:
        mask = draws.input([*draws.thinned(rows, 0.5), keys], mask_dtype)
        # Negated, the -inf that hides a key would be +inf, for which no result is defined.
        others["mask"] = mask._replace(negated=mask.negated and mask_dtype == dtype)
    if draws.chance(0.2):
        others["sinks"] = draws.layout(rows[1:2], draws.choice([dtype, torch.float32]))
    if draws.chance(0.2):
        indices["positions"] = [[draws.own.randrange(2 * keys) for _ in range(queries)]]
    for name, values in indices.items():
        shape = torch.tensor(values).shape
        others[name] = draws.layout(shape, draws.choice([torch.int32, torch.int64]))
    options = {"scale": size**-0.5, "widen": draws.chance(0.5), **_draw_band(draws, keys)}
    options["softcap"] = 2.5 if draws.chance(0.25) else 0.0
    given = {3 + _OPTIONAL.index(name): values for name, values in indices.items()}
    return {"inputs": (*inputs, *others.values()), "out": None, "options": options, "given": given}


def _values(case, count, dtype):
    """A mask has runs of one length. One in fp32 hides keys too, unless the others are fp32."""
    is_shown = (torch.rand(count // (run := 3 ** (case.seed % 7)) + 1) < 0.7)[
        torch.arange(count) // run
    ]
    if dtype == torch.bool:
        return is_shown
    values = normal(count, dtype=dtype, device="cpu")
    return values if dtype == case.inputs[0].dtype else values.where(is_shown, -math.inf)


def _band_of(options, queries, keys, device):
    right = 0 if options["is_causal"] else options["window_right"]
    return band(queries, keys, device, options["window_left"], right, options["lower_right"])


def _sequences(case, q, k, v, mask, _, sinks, cu_seqlens_q, cu_seqlens_k, seqused_k, table, __):
    """Each sequence's place in the results, and its own `q`, `k`, `v` and mask."""
    cuts = [] if cu_seqlens_q is None else cu_seqlens_q.tolist()
    places = [(slice(0, 1), slice(*ends)) for ends in itertools.pairwise(cuts)]
    places = places or [(slice(at, at + 1), slice(None)) for at in range(len(q))]
    for index, (batch, queries) in enumerate(places):
        if table is None:
            own = [k[batch], v[batch]]
        else:
            own = [x[table[index].long()].transpose(0, 1).flatten(1, 2)[None] for x in (k, v)]
        keys = slice(None if seqused_k is None else int(seqused_k[index]))
        if cu_seqlens_k is not None:
            keys = slice(*cu_seqlens_k[index : index + 2].tolist())
        own = [q[batch, :, queries], *(x[:, :, keys] for x in own)]
        shown = _band_of(case.options, own[0].shape[2], own[1].shape[2], q.device)
        if mask is not None:
            entries = mask.expand(len(q), -1, -1, -1)[batch, ..., keys]
            shown = shown & entries if mask.dtype == torch.bool else entries.where(shown, -math.inf)
        yield (batch, slice(None), queries), *own, shown


def _judge(case, results, *inputs):
    (q, *_), sinks = inputs, inputs[5]
    assert results[0].dtype == (torch.float32 if case.options["widen"] else q.dtype)
    results = [each.to(q.device, copy=True) for each in results]
    for place, *own in _sequences(case, *inputs):
        if own[0].numel() and own[1].numel():
            found = [each[place] for each in results]
            assert_near_oracle(found, *own, softcap=case.options["softcap"], sinks=sinks)
            results[0][place] = 0
    assert not results[0].any(), "a query that sees no key has a result"


def _promises(case, memory, results, device):
    """A query that sees its sequence's first key has the same bits alone, with the keys it saw.

    So does one under a mask that has only holes and padding, the same for all queries and heads.
    """
    inputs, rng = memory.place(device)[0], random.Random(case.seed)
    mask, sinks, positions = inputs[3], inputs[5], inputs[-1]
    is_padding = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    place, q, k, v, shown = rng.choice([*_sequences(case, *inputs)])
    if is_padding and positions is None and case.options["window_left"] < 0 and q.numel():
        row = rng.randrange(q.shape[2])
        if (seen := shown[..., row, :].flatten()).any():
            options = {name: case.options[name] for name in ("scale", "widen", "softcap")}
            alone = [q[:, :, row, None], k[:, :, seen], v[:, :, seen], None, None, sinks]
            found = calls.call(replace(case, options=options, card=None), alone, None)
            assert_same_bits(found[0], results[0][place][:, :, row, None])


def _draw_mask(draws):
    rows = draws.size(draws.choice([20, 1500]) if draws.on_gpu else 12)
    shape = [draws.randint(1, 3), draws.randint(1, 3), rows, draws.size(700 if rows < 100 else 60)]
    mask = draws.input(
        shape[draws.randrange(4) :], draws.choice([torch.bool, *draws.usable(DTYPES)])
    )
    inputs = mask._replace(negated=False), None
    return {"inputs": inputs, "out": None, "options": _draw_band(draws, shape[3])}


def _mask_values(case, count, dtype):
    is_shown = _values(case, count, torch.bool)
    if dtype == torch.bool:
        return is_shown
    shown = normal(count, dtype=dtype, device="cpu") * [1, 0, 0, 4000][case.seed // 20 % 4]
    return shown.where(is_shown, random.Random(case.seed).choice([-math.inf, -1e4]))


def _judge_extents(case, result, mask, _):
    """Each row's visible keys, in plain Python. The rest has the bits of the op's formula."""
    if not mask.numel():
        return assert_same_bits(result, torch.empty(0, dtype=torch.int32))
    expected = torch.ops.pmpp._mask_extents(mask, **case.options, backend="torch")
    assert_same_bits(result, expected.cpu())
    shown = _band_of(case.options, *(1, *mask.shape)[-2:], mask.device)
    is_banded = (
        case.options["is_causal"]
        or max(map(case.options.get, ("window_left", "window_right"))) >= 0
    )
    steps = mask.stride()[: -1 - is_banded]
    distinct = mask[tuple(slice(None if step else 1) for step in steps)]
    rows = distinct if mask.dtype != torch.bool else additive(distinct, torch.float32)
    rows = rows.where(shown, -math.inf) if is_banded else rows
    for index, row in enumerate(rows.reshape(-1, mask.shape[-1])[:50].tolist()):
        seen = [key for key, bias in enumerate(row) if bias > max(row) - 8192]
        if any(max(row) - row[key] > 7000 for key in seen):
            continue  # The row may slope, and then hides less.
        low, high, _, is_interval = result[4 * index :][:4].tolist()
        assert (low, high) == ((seen[0], seen[-1] + 1) if seen else (2**31 - 1, 0))
        assert is_interval == (not any(row[low:high]))


TRIALS = {
    "_attention": Trial(_draw, _judge, _values, _promises),
    "_mask_extents": Trial(_draw_mask, _judge_extents, _mask_values),
}
