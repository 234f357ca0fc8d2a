"""Attention's derivatives as formulas in fp32. They build the scores, and can be differentiated."""

import math
from typing import Any, NamedTuple

import torch

from pmpp.core.rules import Tensors
from pmpp.ops.attention.formula import visible
from pmpp.problems.attention import Band

Tensor = torch.Tensor


class Inputs(NamedTuple):
    """The tensors of a call that can have a gradient, and then its lengths."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    #: These two are in fp32, and not yet summed over the axes along which they are broadcast.
    mask: Tensor
    sinks: Tensor
    #: The dot product of each row of the result with its gradient.
    delta: Tensor


def gradients(grad: Tensor, x: Inputs, spoiled: Tensor | None = None, **options: Any) -> Gradients:
    """The rows that `spoiled` marks give NaN to their own query and to the keys that they see."""
    q, grad, scale = x.q.float(), grad.float(), options["scale"]
    keys, values = (_per_query_head(each, q) for each in (x.k, x.v))
    weights, sink_weights, slope = _weights(x, keys, **options)
    of_weights = grad @ values.mT
    delta = (weights * of_weights).sum(-1, keepdim=True)
    if spoiled is not None:
        weights = weights.masked_fill(spoiled & (weights > 0), math.nan)
    of_scores = weights * (of_weights - delta)
    of_products = of_scores * slope * scale
    dk, dv = (
        each.unflatten(1, (x.k.shape[1], -1)).sum(2).to(x.k.dtype)
        for each in (of_products.mT @ q, weights.mT @ grad)
    )
    dq = (of_products @ keys).to(x.q.dtype)
    return Gradients(dq, dk, dv, of_scores, -sink_weights * delta, delta.squeeze(-1))


def tangent(x: Inputs, of: Tensors, **options: Any) -> Tensor:
    """Of the result, from the tangents `of` the first five inputs."""
    dq, dk, dv = (torch.zeros_like(p) if t is None else t for p, t in zip(x[:3], of))  # noqa: B905
    keys, values, dk, dv = (_per_query_head(each, x.q) for each in (x.k, x.v, dk, dv))
    weights, sink_weights, slope = _weights(x, keys, **options)
    of_scores = (dq.float() @ keys.mT + x.q.float() @ dk.mT) * options["scale"] * slope
    of_scores = of_scores if of[3] is None else of_scores + of[3]
    mean = (weights * of_scores).sum(-1, keepdim=True)
    mean = mean if of[4] is None else mean + sink_weights * of[4].view(-1, 1, 1)
    return (weights * (of_scores - mean)) @ values + weights @ dv


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values in fp32, repeated for each query head of their group."""
    return x.float().unsqueeze(2).expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def _weights(
    x: Inputs, keys: Tensor, *, scale: float, softcap: float, **band: int
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The softmax's weights for the keys and for the sink, and the soft cap's derivative."""
    scores = x.q.float() @ keys.mT * scale
    slope: Tensor | float = 1.0
    if softcap:
        scores = (scores / softcap).tanh()
        scores, slope = scores * softcap, 1 - scores.square()
    if x.mask is not None:
        scores = scores.where(x.mask, -math.inf) if x.mask.dtype == torch.bool else scores + x.mask
    scores = scores.where(visible(x.q, x.k, Band.of(**band), *x[5:]), -math.inf)
    # A row that sees no key gives all its weight to a sink, whose value is zero.
    sinks = torch.where(scores.isneginf().all(-1, keepdim=True), 0.0, -math.inf).float()
    if x.sinks is not None:
        sinks = x.sinks.float().view(-1, 1, 1).where(sinks != 0, sinks)
    weights = torch.cat([scores, sinks], -1).softmax(-1)
    return weights[..., :-1], weights[..., -1:], slope
