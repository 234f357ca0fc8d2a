"""Attention's derivatives as formulas in fp32. They build the scores, and can be differentiated."""

import math

import torch

from pmpp.core.rules import Tensors

Tensor = torch.Tensor


def per_query_head(x: Tensor, heads: int) -> Tensor:
    """Keys or values, repeated for each query head of their group."""
    return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def sum_of_group(grad: Tensor, key_heads: int) -> Tensor:
    return grad.unflatten(1, (key_heads, -1)).sum(2)


def causal_mask(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()


def gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of `q`, `k`, `v` and the scores."""
    keys, values = (per_query_head(x.float(), q.shape[1]) for x in (k, v))
    weights, grad = _weights(q.float(), keys, mask, scale, is_causal), grad.float()
    of_scores = _through_softmax(weights, grad @ values.mT)
    return (
        (of_scores @ keys * scale).to(q.dtype),
        sum_of_group(of_scores.mT @ q.float() * scale, k.shape[1]).to(k.dtype),
        sum_of_group(weights.mT @ grad, k.shape[1]).to(v.dtype),
        of_scores,
    )


def tangent(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, of: Tensors, scale: float, is_causal: bool
) -> Tensor:
    """Of the result, from the tangents `of` the four tensors."""
    dq, dk, dv = (torch.zeros_like(x) if t is None else t for x, t in zip((q, k, v), of))  # noqa: B905
    keys, values, dk, dv = (per_query_head(x.float(), q.shape[1]) for x in (k, v, dk, dv))
    weights = _weights(q.float(), keys, mask, scale, is_causal)
    of_scores = (dq.float() @ keys.mT + q.float() @ dk.mT) * scale
    of_scores = of_scores if of[3] is None else of_scores + of[3]
    return _through_softmax(weights, of_scores) @ values + weights @ dv


def _weights(q: Tensor, keys: Tensor, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """Zero in a row that sees no key."""
    scores = q @ keys.mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.where(causal_mask(q, keys), -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def _through_softmax(weights: Tensor, change: Tensor) -> Tensor:
    """Softmax's Jacobian is symmetric, so this serves both tangents and gradients."""
    return weights * (change - (weights * change).sum(-1, keepdim=True))
