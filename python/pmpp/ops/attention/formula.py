"""Attention in plain PyTorch and fp64. It is the exact meaning of the op's arguments."""

import math

import torch
from torch.nn.functional import pad

from pmpp.problems.attention import Band

Tensor = torch.Tensor


def in_band(band: Band, query: Tensor, key: Tensor, queries: Tensor | int, keys: Tensor) -> Tensor:
    """Whether `query` of `queries` may see `key` of `keys`, both counted within their sequence."""
    diagonal = query + (keys - queries) if band.lower_right else query
    is_visible = (key >= 0) & (key < keys)
    if band.left >= 0:
        is_visible = is_visible & (diagonal - key <= band.left)
    if band.right >= 0:
        is_visible = is_visible & (key - diagonal <= band.right)
    return is_visible


def visible(
    q: Tensor,
    k: Tensor,
    band: Band,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Tensor:
    """Which keys the lengths and the band let each query see. It broadcasts to (B, 1, L, S)."""
    batches, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    query = torch.arange(queries, device=q.device)[:, None]
    key = torch.arange(keys, device=q.device)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        used = key.new_full((1,), keys) if seqused_k is None else seqused_k.clamp(0, keys)
        return in_band(band, query, key, queries, used.view(-1, 1, 1, 1))
    batch = torch.arange(batches, device=q.device).view(-1, 1, 1, 1)
    sequence, query, count = _locate(cu_seqlens_q, batch * queries + query)
    used = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    key = batch * keys + key - cu_seqlens_k[sequence]
    return in_band(band, query, key, count, pad(used, (0, 1))[sequence])


def _locate(cu_seqlens: Tensor, token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, its index there and that sequence's length.

    Tokens past the last sequence are given one more.
    """
    sequence = torch.searchsorted(cu_seqlens[1:].long().contiguous(), token, right=True)
    return sequence, token - cu_seqlens[sequence], pad(cu_seqlens.diff(), (0, 1))[sequence]


def _gather(pages: Tensor, block_table: Tensor) -> Tensor:
    """The keys or values in the order of the table's rows. A page that does not exist is zeros."""
    table = torch.atleast_2d(block_table).long()
    exists = (table >= 0) & (table < pages.shape[0])
    found = pages[table.where(exists, 0)].where(exists[..., None, None, None], 0)
    return found.transpose(1, 2).flatten(2, 3)


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    extents: Tensor | None,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    positions: Tensor | None,
    *,
    scale: float,
    widen: bool,
    softcap: float,
    **band: int,
) -> tuple[Tensor, Tensor]:
    if block_table is not None:
        k, v = _gather(k, block_table), _gather(v, block_table)
        if cu_seqlens_q is not None and cu_seqlens_k is None:
            assert seqused_k is not None
            cu_seqlens_k = torch.arange(len(k) + 1, device=q.device) * k.shape[2]
            seqused_k = seqused_k.clamp(0, k.shape[2])
            k, v = (x.transpose(0, 1).flatten(1, 2)[None] for x in (k, v))
    is_visible = visible(q, k, Band.of(**band), cu_seqlens_q, cu_seqlens_k, seqused_k)
    keys, values = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ keys.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None and mask.dtype == torch.bool:
        is_visible = is_visible & mask
    elif mask is not None:
        scores, is_visible = scores + mask, is_visible & (mask != -math.inf)
    scores = scores.where(is_visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)], 3)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., : k.shape[2]]
    total = scores.logsumexp(-1).masked_fill(is_empty.squeeze(-1), 0)
    # A weight of zero would not keep NaN out, so such values reach only the rows that see them.
    is_finite = values.isfinite()
    result = weights @ values.where(is_finite, 0)
    is_reached = is_visible.expand(weights.shape).double() @ (~is_finite).double() > 0
    result = result.masked_fill(is_reached, math.nan)
    return result.to(torch.float32 if widen else q.dtype), total.float()
