"""Fused attention whose bits depend only on a query and the keys that it sees.

It returns the result and each row's log-sum-exp. Both are zero for a row that sees no key. A
sequence is a batch entry, and a query sees the keys of its sequence that all of these allow.

- `mask` is boolean, or is added to the scores. `extents` is the result of `_mask_extents` for the
  same mask, band and `seqused_k`, and spares the call its own scan.
- `is_causal`, `window_left` and `window_right` make a band around the diagonal, which starts at the
  first key, or with `lower_right` ends at the last. A window of -1 has no bound.
- `cu_seqlens_q` and `cu_seqlens_k` cut the batch's tokens, counted row after row, into sequences
  that each lie within a row. Queries past the last sequence see no key.
- `seqused_k` has the number of keys that each sequence uses.
- `block_table` lists pages, which are then the first axis of `k` and `v`. It has a row for each
  sequence, or is one list into whose slots `cu_seqlens_k` points.

`softcap` bounds the scaled scores with a tanh, before the mask is added. `sinks` has one more logit
for each head, whose value is zero. `positions` changes only the order of sums: it says which token
of its sequence a causal query is, for when a sliding window no longer shows the first.
"""

import torch

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, contiguous_strides, holds, is_one
from pmpp.core.triton import Triton
from pmpp.ops.attention import cuda
from pmpp.ops.attention import extents as scan
from pmpp.ops.attention.formula import formula
from pmpp.ops.attention.rules import RULES
from pmpp.problems.attention import INDICES, Band, describe

NAME = "_attention"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: A head's size is a multiple of the first, and at most the second.
SIZE_STEP, MOST_SIZE = 8, 512
_FLOAT32_MAX = torch.finfo(torch.float32).max


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    extents: torch.Tensor | None,
    sinks: torch.Tensor | None,
    *indices: torch.Tensor | None,
    scale: float,
    widen: bool,
    softcap: float,
    **band: int,
) -> tuple[Result, Result]:
    named = dict(zip(INDICES, indices, strict=True))
    device = common_device(NAME, q=q, k=k, v=v, mask=mask, extents=extents, sinks=sinks, **named)
    require_dtype(NAME, "q", q.dtype, DTYPES)
    require_dtype(NAME, "k", k.dtype, [q.dtype])
    require_dtype(NAME, "v", v.dtype, [q.dtype])
    if not _fit(q, k, v, is_paged=named["block_table"] is not None):
        raise ValueError(
            f"pmpp.{NAME}: q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and "
            f"{tuple(v.shape)}; they must be (B, G * H, L, E), (B, H, S, E) and (B, H, S, F), "
            f"with H and S above 0, and E and F multiples of {SIZE_STEP} up to {MOST_SIZE}"
        )
    rows = tuple(q.shape[:3])
    scan.check_windows(NAME, band)
    if any(each is not None for each in indices):
        _check_indices(q, mask, named)
    if mask is not None:
        require_dtype(NAME, "mask", mask.dtype, dict.fromkeys((torch.bool, q.dtype, torch.float32)))
        scores = (*rows, k.shape[2])
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.dim() > 4 or not all(is_one(own) or agree(own, full) for own, full in pairs):
            raise ValueError(
                f"pmpp.{NAME}: mask has shape {tuple(mask.shape)}, "
                f"which does not broadcast to {scores}"
            )
    if extents is not None and not _are_extents(extents, q, k, mask, named["seqused_k"], band):
        raise ValueError(
            f"pmpp.{NAME}: extents must be the result of {scan.NAME}, with this call's band and "
            "seqused_k, for a mask with an entry for each key"
        )
    if sinks is not None:
        require_dtype(NAME, "sinks", sinks.dtype, dict.fromkeys((q.dtype, torch.float32)))
        _require_shape("sinks", sinks, (rows[1],))
    if isinstance(scale, float) and not 0 < scale <= _FLOAT32_MAX:
        raise ValueError(f"pmpp.{NAME}: scale is {scale}; it must be positive and finite in fp32")
    if isinstance(softcap, float) and not 0 <= softcap <= _FLOAT32_MAX:
        raise ValueError(
            f"pmpp.{NAME}: softcap is {softcap}; it must be 0, or positive and finite in fp32"
        )
    shape = (*rows, v.shape[3])
    return (
        Result(shape, strides_like(q, k, shape), torch.float32 if widen else q.dtype, device),
        Result(rows, contiguous_strides(rows), torch.float32, device),
    )


def _fit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_paged: bool) -> bool:
    return (
        q.dim() == k.dim() == v.dim() == 4
        and (not holds(k.shape[0] == 0) if is_paged else agree(q.shape[0], k.shape[0]))
        and agree(q.shape[3], k.shape[3])
        and all(map(agree, k.shape[:3], v.shape[:3]))
        and not (holds(k.shape[1] == 0) or holds(k.shape[2] == 0))
        and agree(q.shape[1] % k.shape[1], 0)
        and all(0 < n <= MOST_SIZE and n % SIZE_STEP == 0 for n in (k.shape[3], v.shape[3]))
    )


def _require_shape(name: str, tensor: torch.Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and not (
        tensor.dim() == len(shape) and all(map(agree, tensor.shape, shape))
    ):
        raise ValueError(f"pmpp.{NAME}: {name} has shape {tuple(tensor.shape)}; it must be {shape}")


def _check_indices(
    q: torch.Tensor, mask: torch.Tensor | None, named: dict[str, torch.Tensor | None]
) -> None:
    for name, tensor in named.items():
        if tensor is not None:
            require_dtype(NAME, name, tensor.dtype, scan.INDEX_DTYPES)
    cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, positions = named.values()
    is_packed, table_axes = cu_seqlens_q is not None, 2 if cu_seqlens_k is None else 1
    for is_wrong, rule in (
        (cu_seqlens_k is not None and not is_packed, "cu_seqlens_k needs cu_seqlens_q"),
        (
            is_packed and cu_seqlens_k is None and block_table is None,
            "cu_seqlens_q needs cu_seqlens_k or block_table",
        ),
        (
            mask is not None and (is_packed or block_table is not None),
            "mask cannot come with cu_seqlens_q or block_table",
        ),
        (
            block_table is not None and cu_seqlens_k is None and seqused_k is None,
            "block_table needs cu_seqlens_k or seqused_k",
        ),
        (
            block_table is not None and is_packed and not is_one(q.shape[0]),
            f"q has a batch of {q.shape[0]}; with cu_seqlens_q and block_table it must be 1",
        ),
    ):
        if is_wrong:
            raise ValueError(f"pmpp.{NAME}: {rule}")
    sequences = q.shape[0]
    if cu_seqlens_q is not None:
        sequences = max(cu_seqlens_q.numel() - 1, 1)
    _require_shape("cu_seqlens_q", cu_seqlens_q, (sequences + 1,))
    _require_shape("cu_seqlens_k", cu_seqlens_k, (sequences + 1,))
    _require_shape("seqused_k", seqused_k, (sequences,))
    if block_table is not None:
        pages = max(block_table.shape[-1], 1) if block_table.dim() else 1
        _require_shape("block_table", block_table, (sequences, pages)[-table_axes:])
    if positions is not None:
        is_shared = positions.dim() == 2 and is_one(positions.shape[0])
        _require_shape("positions", positions, (1 if is_shared else q.shape[0], q.shape[2]))


def _are_extents(
    extents: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    mask: torch.Tensor | None,
    seqused_k: torch.Tensor | None,
    band: dict[str, int],
) -> bool:
    if mask is None or mask.dim() == 0 or (extents.dtype, extents.dim()) != (torch.int32, 1):
        return False
    if Band.of(**band).has_bound:
        mask = mask.expand(*mask.shape[:-2], q.shape[2], mask.shape[-1])
    words = scan.check(mask, seqused_k, **band).shape[0]
    return agree(mask.shape[-1], k.shape[2]) and agree(extents.shape[0], words)


def strides_like(q: torch.Tensor, k: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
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


def triton() -> Triton:
    from pmpp.triton_ops.attention.launch import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor q, Tensor k, Tensor v, "
    + ", ".join(f"Tensor? {name}=None" for name in ("mask", "extents", "sinks", *INDICES)),
    # `widen` leaves the result in fp32, where a change in the order of a sum is seldom hidden.
    options="float scale, bool is_causal=False, bool widen=False, bool lower_right=False, "
    "int window_left=-1, int window_right=-1, float softcap=0.0",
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
