"""`_linear_attention`: the recurrence of the gated delta rule and of Mamba-2.

For each token and head, with a state `S` of K rows and V columns:

    S = exp(g) * S
    S = S + outer(k, beta * (v - k @ S if delta else v))
    out = scale * q @ S

`q` and `k` are (B, T, key heads, K), `v` is (B, T, H, V), `beta` is (B, T, H), and `g` is
(B, T, H, 1) or, for the delta rule, (B, T, H, K). The state starts as `state` or as zeros, and is
zeroed wherever `sequences` (B, T) changes. The results are `out` and the last state, in fp32.
"""

import math
from typing import Any

import torch

from pmpp.core.checks import common_device, require_dtype, require_shape
from pmpp.core.formula_rules import FORMULA_RULES
from pmpp.core.op import Op, Result
from pmpp.core.sizes import contiguous_strides, is_one
from pmpp.ops.recurrence import cuda

NAME = "_linear_attention"
#: The tokens that the formula takes at a time.
_CHUNK = 64

Tensor = torch.Tensor


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    sequences: Tensor | None,
    *,
    scale: float,
    delta: bool,
    normalize: bool,
    transposed: bool,
    widen: bool,
) -> tuple[Result, Result]:
    device = common_device(NAME, q=q, k=k, v=v, g=g, beta=beta, state=state, sequences=sequences)
    require_dtype(NAME, "q", q.dtype, cuda.DTYPES)
    if q.dim() != 4 or v.dim() != 4 or not q.shape[2] or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"pmpp.{NAME}: q and v have shapes {tuple(q.shape)} and {tuple(v.shape)}; "
            "they must be (B, T, G, K) and (B, T, H, V), where G divides H"
        )
    (batch, tokens, _, rows), (heads, columns) = q.shape, v.shape[2:]
    decays = rows if delta and g.dim() == 4 and not is_one(g.shape[3]) else 1
    state_shape = (batch, heads, *((columns, rows) if transposed else (rows, columns)))
    for name, tensor, shape, *dtypes in (
        ("k", k, q.shape, q.dtype),
        ("v", v, (batch, tokens, heads, columns), q.dtype),
        ("g", g, (batch, tokens, heads, decays), torch.float32),
        ("beta", beta, (batch, tokens, heads), q.dtype, torch.float32),
        ("state", state, state_shape, torch.float32),
        ("sequences", sequences, (batch, tokens), torch.int64),
    ):
        if tensor is not None:
            require_dtype(NAME, name, tensor.dtype, dtypes)
            require_shape(NAME, name, tensor, shape)
    dtype = torch.float32 if widen else q.dtype
    return (
        Result(tuple(v.shape), contiguous_strides(v.shape), dtype, device),
        Result(state_shape, contiguous_strides(state_shape), torch.float32, device),
    )


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    sequences: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The chunked form, whose backward keeps one state for each chunk and not for each token."""
    dtype = torch.float32 if options["widen"] else q.dtype
    q, k, v, g, beta = (x.transpose(1, 2).float() for x in (q, k, v, g, beta.unsqueeze(3)))
    if options["normalize"]:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * options["scale"], k))
    if state is None:
        state = v.new_zeros((*k.shape[:2], k.shape[3], v.shape[3]))
    elif options["transposed"]:
        state = state.mT
    starts = torch.zeros_like(beta[:, :1], dtype=torch.bool)
    if sequences is not None:
        starts[:, 0, 1:, 0] = sequences[:, 1:] != sequences[:, :-1]

    outs = []
    for chunk in zip(*(x.split(_CHUNK, 2) for x in (q, k, v, g, beta, starts)), strict=True):
        out, state = _chunk(state, options["delta"], *chunk) if v.shape[2] else (v, state)
        outs.append(out)
    return torch.cat(outs, 2).transpose(1, 2).to(dtype), state.mT if options[
        "transposed"
    ] else state


def _chunk(state: Tensor, delta: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta, starts = tensors
    sequence, total = starts.cumsum(2), g.cumsum(2)
    # How much is left at a token of the first state, and of each earlier token's update.
    carried = total.exp() * (sequence == 0)
    is_seen = (sequence == sequence.mT).tril().unsqueeze(4)
    decay = (total.unsqueeze(3) - total.unsqueeze(2)).masked_fill(~is_seen, -math.inf).exp()

    def scores(x: Tensor) -> Tensor:
        if is_one(g.shape[3]):
            return x @ k.mT * decay.squeeze(4)
        return (x.unsqueeze(3) * k.unsqueeze(2) * decay).sum(4)

    updates = beta * (v - (k * carried) @ state if delta else v)
    if delta:
        system = beta * scores(k)
        updates = torch.linalg.solve_triangular(system, updates, upper=False, unitriangular=True)
    out = (q * carried) @ state + scores(q) @ updates
    return out, state * carried[:, :, -1:].mT + (k * decay[:, :, -1]).mT @ updates


OP = Op(
    name=NAME,
    tensors="Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state=None, "
    "Tensor? sequences=None",
    # `normalize` gives `q` and `k` unit length, `transposed` makes both states (B, H, V, K), and
    # `widen` asks for `out` in fp32.
    options="float scale=1.0, bool delta=True, bool normalize=False, bool transposed=False, "
    "bool widen=False",
    results=2,
    check=check,
    formula=formula,
    describe=cuda.describe,
    cuda=cuda.plan,
    kernels="recurrence",
    rules=FORMULA_RULES,
)
