"""`causal_lower_right`, jagged tensors and `varlen_attn` in the mode.

What these leave to torch reaches one of its attention ops, whose route gives the warning.
"""

import functools
from typing import Any

import torch

from pmpp.core.unrouted import is_unrouted
from pmpp.invariance.attention import attend, attend_heads, autocast, why_not
from pmpp.invariance.routes import Level, Route, Uncovered
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.torch_private.attention_forms import jagged_like, varlen_ops
from pmpp.torch_private.tracers import constant_when_compiled

Tensor = torch.Tensor


@constant_when_compiled  # Every compiled graph is already guarded on the mode.
def _is_routed() -> bool:
    return is_batch_invariant_enabled() and not is_unrouted()


def lower_right(
    device_type: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_ours = query.device.type == device_type and attn_mask.variant.name == "LOWER_RIGHT"
    if not (is_ours and _is_routed()) or is_causal:
        return NotImplemented
    query, key, value = autocast(query, key, value)
    if why_not(query, key, value, None, dropout_p, scale, enable_gqa):
        return NotImplemented
    if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        return NotImplemented
    return attend(query, key, value, None, scale, enable_gqa, is_causal=True, lower_right=True)


def jagged(
    device_type: str,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Takes tensors of shape (batch, heads, jagged, size)."""
    tensors = query, key, value
    if not (query.device.type == device_type and _is_routed() and attn_mask is None):
        return NotImplemented
    if not all(x.is_nested and x.dim() == 4 and _is_jagged(x.shape[2]) for x in tensors):
        return NotImplemented
    if query.shape[0] != key.shape[0] or key.shape[2] != value.shape[2]:
        return NotImplemented
    query, key, value = (_without_gaps(x.transpose(1, 2)) for x in tensors)
    q, k, v = autocast(*(_heads_first(x.values()) for x in (query, key, value)))
    if why_not(q, k, v, None, dropout_p, scale, enable_gqa) or not _share_heads(q, k, v):
        return NotImplemented
    lengths = {"cu_seqlens_q": query.offsets(), "cu_seqlens_k": key.offsets()}
    result = attend_heads(q, k, v, None, scale, is_causal=is_causal, **lengths)[0]
    return jagged_like(result[0].transpose(0, 1).contiguous(), query).transpose(1, 2)


def _is_jagged(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.is_nested_int()


def _without_gaps(tensor: Any) -> Any:
    return tensor if tensor.lengths() is None else tensor.contiguous()


def _heads_first(tokens: Tensor) -> Tensor:
    """Packed tokens become a batch of one, and pages a batch of pages."""
    return tokens.transpose(0, 1)[None] if tokens.dim() == 3 else tokens.transpose(1, 2)


def _share_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the op takes these as they are. torch's broadcasting would accept more."""
    return k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0 and k.shape[2] > 0


def _varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    *choice_of_kernel: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the result, the log-sum-exp and the state of a dropout that never runs."""
    if (query.dim(), key.dim(), value.dim()) != (3, *[3 if block_table is None else 4] * 2):
        raise Uncovered("its shapes do not fit")
    q, k, v = map(_heads_first, (query, key, value))
    if reason := why_not(q, k, v, None, 0.0, scale, enable_gqa=True):
        raise Uncovered(reason)
    if not _share_heads(q, k, v):
        raise Uncovered("its shapes do not fit")
    left, right = window_size or (-1, -1)
    if block_table is not None and cu_seq_k is not None:
        seqused_k, cu_seq_k = cu_seq_k.diff() if seqused_k is None else seqused_k, None
    result, lse = attend_heads(
        *(q, k, v, None, scale),
        cu_seqlens_q=cu_seq_q,
        cu_seqlens_k=cu_seq_k,
        seqused_k=seqused_k,
        block_table=block_table,
        is_causal=is_causal,
        lower_right=True,
        window_left=max(left, -1),
        window_right=max(right, -1),
    )
    return result[0].transpose(0, 1), lse[0], query.new_empty(2, dtype=torch.uint64)


def _varlen_out(out: Tensor, *arguments: Any) -> Tensor:
    result, lse, _ = _varlen(*arguments)
    out.copy_(result)
    return lse


@functools.cache
def routes() -> list[Route]:
    """For the ops behind `varlen_attn`, which exist only once its module is imported."""
    plain, with_out = varlen_ops()
    found = [Route(plain, _varlen, Level.COMPOSITE)]
    return found if with_out is None else [*found, Route(with_out, _varlen_out, Level.COMPOSITE)]
