"""Plans attention's backward pass for Hopper: the queries' records, then dK and dV, then dQ."""

import math

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.ops.attention.cuda import ARCH, Steps, dtype_name
from pmpp.problems.attention import AttentionProblem
from pmpp.problems.attention_backward import LENGTHS, BackwardProblem

#: By the most columns in a head, the rows that a CTA keeps.
_BLOCK_ROWS = {64: 128, 128: 128, 256: 64}
#: As in `csrc/kernels/attention/backward/params.cuh`.
_TILE_ROWS, _TILE_BYTES = 64, 1568
#: The share of L2 for the rows that CTAs stream at the same time.
_L2_DIVISOR = 6
#: A split of fewer streamed rows would spend most of its time on its prologue and epilogue.
_MIN_SPLIT_ROWS = 512


def plan(problem: BackwardProblem, card: Card) -> Plan:
    x = problem.forward
    head_dim = next((n for n in _BLOCK_ROWS if max(x.key_size, x.value_size) <= n), None)
    if card.arch != ARCH or x.dtype == torch.float32 or head_dim is None:
        raise Unsupported("its gradients are for 16-bit heads of up to 256 columns on Hopper")
    if head_dim == 256 and x.mask_dtype == torch.float32:
        raise Unsupported("its gradients take a mask in fp32 only with heads of up to 128 columns")
    x.require_small_indices()
    block_rows = _BLOCK_ROWS[head_dim]
    steps, dtype = Steps(), dtype_name(x.dtype)
    query_rows, key_rows = (x.batches, x.heads, x.queries), (x.batches, x.key_heads, x.keys)
    buffers, strides = {"mask": Buffer("mask")}, {}
    for name, tensor, shape, kind in (
        ("q", x.q, (*query_rows, x.key_size), x.dtype),
        ("grad", problem.grad, (*query_rows, x.value_size), x.dtype),
        ("k", x.k, (*key_rows, x.key_size), x.dtype),
        ("v", x.v, (*key_rows, x.value_size), x.dtype),
        ("result", x.out, (*query_rows, x.value_size), x.dtype),
        ("mask", x.mask, (*query_rows, x.keys), x.mask_dtype),
    ):
        if tensor is not None and kind is not None:
            is_fit = tensor.column == 1 if name == "mask" else tensor.has_vectors
            buffer, tensor = (
                (Buffer(name), tensor) if is_fit else steps.copy(name, tensor, shape, kind)
            )
            buffers[name], strides[name] = buffer, tensor[:3]

    tiles = x.batches * x.heads * (ceil_div(x.queries, _TILE_ROWS) + 1)
    records = steps.reserve(VECTOR_BYTES + tiles * _TILE_BYTES)
    shared: Settings = {
        "query_shape": (*query_rows, x.key_size),
        "value_size": x.value_size,
        "mask_bytes": x.mask_dtype.itemsize if x.mask_dtype else 0,
        **{name: strides[name] for name in ("grad", "mask") if name in strides},
    }
    of_records: Settings = {
        "result": strides["result"],
        "lse": problem.lse[:3],
        "extents": problem.extents,
        "keys": x.keys,
        "band": x.band,
        "sequences": x.sequences,
        **problem.length_strides,
    }
    names = "grad", "result", "lse", "fourth", "mask", "extents", *LENGTHS
    used = [records, *(buffers.get(name, Buffer(name)) for name in names)]
    steps.steps.append(Step(f"attention_records_{dtype}", used, {**shared, **of_records}))

    key_shape, splits = (*key_rows, x.key_size), _splits(x, card, block_rows)
    dq, dk, dv = (each[:3] for each in problem.gradients)
    of_keys: Settings = {"key_shape": key_shape, "dk": dk, "dv": dv, "splits": splits}
    row_bytes = (x.key_size + x.value_size) * x.dtype.itemsize
    partial_bytes = 2 * row_bytes * math.prod(key_rows) * splits if splits > 1 else 0
    key_results = [Buffer("second"), Buffer("third"), steps.reserve(partial_bytes)]
    fitting_rows = card.l2_bytes // _L2_DIVISOR // row_bytes
    variant = f"{dtype}_{head_dim}" + "_general" * (x.mask is not None or x.has_softcap)
    for side, results, own, works, section_heads in (
        (
            "keys",
            key_results,
            of_keys,
            x.batches * x.key_heads * ceil_div(x.keys, block_rows) * splits,
            max(fitting_rows // (x.group * x.queries), 1),
        ),
        (
            "queries",
            [Buffer("out")] * 3,
            {"key_shape": key_shape, "dq": dq},
            x.batches * x.heads * ceil_div(x.queries, block_rows),
            max(fitting_rows // x.keys, 1) * x.group,
        ),
    ):
        settings = {**shared, **own, **{name: strides[name] for name in "qkv"}}
        settings |= {"ctas": min(works, card.num_sms), "section_heads": section_heads}
        used = [*(buffers[name] for name in ("q", "grad", "k", "v", "mask")), records, *results]
        steps.steps.append(Step(f"attention_of_{side}_{variant}", used, settings))
    if splits > 1:
        settings = {**of_keys, "value_size": x.value_size}
        steps.steps.append(Step(f"attention_reduce_{dtype}", key_results, settings))
    return Plan(steps.steps, steps.scratch)


def _splits(x: AttentionProblem, card: Card, block_rows: int) -> int:
    """The CTAs that share a block of keys, so that none has much more than an SM's share to do.

    Both passes run at once. That of the keys has four of the seven products, and with a causal
    mask its first block has twice the mean.
    """
    blocks = x.batches * x.key_heads * ceil_div(x.keys, block_rows)
    longest = 4 / 7 * card.num_sms / blocks * (2 if x.band.has_bound or x.mask else 1)
    return max(min(int(longest + 0.7), x.group * x.queries // _MIN_SPLIT_ROWS), 1)
