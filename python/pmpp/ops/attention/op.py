"""Fused attention whose bits depend only on a query and the keys that it sees.

It returns the result and each row's log-sum-exp. Both are zero for a row that sees no key.
`extents` is the result of `_mask_extents(mask)`, and spares the CUDA back end its own scan.
"""

import math

import torch

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, contiguous_strides, holds, is_one
from pmpp.core.triton import Triton
from pmpp.ops.attention import cuda
from pmpp.ops.attention import extents as scan
from pmpp.ops.attention.rules import RULES
from pmpp.problems.attention import describe

NAME = "_attention"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: A head's size is a multiple of the first, and at most the second.
SIZE_STEP, MOST_SIZE = 8, 256


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    extents: torch.Tensor | None = None,
    *,
    scale: float,
    is_causal: bool,
    widen: bool,
) -> tuple[Result, Result]:
    device = common_device(NAME, q=q, k=k, v=v, mask=mask, extents=extents)
    require_dtype(NAME, "q", q.dtype, DTYPES)
    require_dtype(NAME, "k", k.dtype, [q.dtype])
    require_dtype(NAME, "v", v.dtype, [q.dtype])
    if not _fit(q, k, v):
        raise ValueError(
            f"pmpp.{NAME}: q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and "
            f"{tuple(v.shape)}; they must be (B, G * H, L, E), (B, H, S, E) and (B, H, S, F), "
            f"with H and S above 0, and E and F multiples of {SIZE_STEP} up to {MOST_SIZE}"
        )
    rows = tuple(q.shape[:3])
    if mask is not None:
        require_dtype(NAME, "mask", mask.dtype, dict.fromkeys((torch.bool, q.dtype, torch.float32)))
        scores = (*rows, k.shape[2])
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.dim() > 4 or not all(is_one(own) or agree(own, full) for own, full in pairs):
            raise ValueError(
                f"pmpp.{NAME}: mask has shape {tuple(mask.shape)}, "
                f"which does not broadcast to {scores}"
            )
    if extents is not None and (is_causal or not _are_extents_of(extents, mask, k.shape[2])):
        raise ValueError(
            f"pmpp.{NAME}: extents must be the result of {scan.NAME}(mask), for a mask with an "
            "entry for each key, in a call that is not causal"
        )
    if isinstance(scale, float) and not 0 < scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"pmpp.{NAME}: scale is {scale}; it must be positive and finite in fp32")
    shape = (*rows, v.shape[3])
    return (
        Result(shape, _strides(q, k, shape), torch.float32 if widen else q.dtype, device),
        Result(rows, contiguous_strides(rows), torch.float32, device),
    )


def _fit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    return (
        q.dim() == k.dim() == v.dim() == 4
        and all(map(agree, (q.shape[0], q.shape[3]), (k.shape[0], k.shape[3])))
        and all(map(agree, k.shape[:3], v.shape[:3]))
        and not (holds(k.shape[1] == 0) or holds(k.shape[2] == 0))
        and agree(q.shape[1] % k.shape[1], 0)
        and all(0 < n <= MOST_SIZE and n % SIZE_STEP == 0 for n in (k.shape[3], v.shape[3]))
    )


def _are_extents_of(extents: torch.Tensor, mask: torch.Tensor | None, keys: int) -> bool:
    if mask is None or mask.dim() == 0 or (extents.dtype, extents.dim()) != (torch.int32, 1):
        return False
    return agree(mask.shape[-1], keys) and agree(extents.shape[0], scan.check(mask).shape[0])


def _strides(q: torch.Tensor, k: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As torch lays it out: like `q` in 16 bits, and otherwise as its kernel for fp32 does."""
    if q.dtype == torch.float32:
        order = [0, 2, 1] if holds(q.shape[1] == k.shape[1]) else [0, 1, 2]
    else:
        order = []
        for axis in range(3):
            step = q.stride(axis)
            is_broadcast = holds(step == 0)
            slower = [
                other
                for other in order
                if is_broadcast or holds(q.stride(other) == 0) or not holds(q.stride(other) < step)
            ]
            order.insert(len(slower), axis)
    strides = contiguous_strides([*(shape[axis] for axis in order), shape[3]])
    return (*(strides[order.index(axis)] for axis in range(3)), 1)


def formula(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    extents: torch.Tensor | None = None,
    *,
    scale: float,
    is_causal: bool,
    widen: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    keys, values = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ keys.mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.where(scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    result = scores.softmax(-1).masked_fill(is_empty, 0) @ values
    total = scores.logsumexp(-1).masked_fill(is_empty.squeeze(-1), 0)
    return result.to(torch.float32 if widen else q.dtype), total.float()


def triton() -> Triton:
    from pmpp.triton_ops.attention.launch import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? extents=None",
    # `widen` leaves the result in fp32, where a change in the order of a sum is seldom hidden.
    options="float scale, bool is_causal=False, bool widen=False",
    results=2,
    check=check,
    formula=formula,
    describe=describe,
    cuda=lambda problem, card: cuda.plan(problem, card),
    kernels="attention",
    triton=triton,
    rules=RULES,
    prefers_triton=lambda card: card.arch != cuda.ARCH,
)
