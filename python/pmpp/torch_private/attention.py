"""Torch's fused kernels for attention's gradients, which it offers only after its own forward.

Each takes the forward's result and log-sum-exp, and gives the gradients of `q`, `k` and `v`.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

aten = torch.ops.aten
Tensor = torch.Tensor

# Torch keeps cuDNN's plans under a key that, in some versions, leaves out the strides of the result
# and of its gradient. A plan made for other strides gives wrong gradients. The key holds the bytes
# of the dropout probability, so minus zero gives pmpp plans of its own, and `cudnn` makes those
# strides follow from the strides of `q`.
_NO_DROPOUT = -0.0


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    #: An additive mask, of four axes, expanded along the batch, the queries and the keys.
    bias: Tensor | None
    is_causal: bool
    scale: float


def cudnn(x: Inputs, grad: Tensor, saved: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
    """Without `saved`, it runs torch's forward first."""
    if saved is None:
        saved = aten._scaled_dot_product_cudnn_attention.default(
            x.q, x.k, x.v, x.bias, True, _NO_DROPOUT, x.is_causal, scale=x.scale
        )[:2]
    order = sorted(range(3), key=x.q.stride, reverse=True)
    grad, out = _in_order(grad, order), _in_order(saved[0], order)
    lse, seed = saved[1].view(*x.q.shape[:3], 1), x.q.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_cudnn_attention_backward.default(
        *(grad, x.q, x.k, x.v, out, lse, seed, seed, x.bias, None, None),
        *(x.q.shape[2], x.k.shape[2], _NO_DROPOUT, x.is_causal),
        scale=x.scale,
    )


def flash(x: Inputs, grad: Tensor, saved: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    state = x.q.new_empty(2, dtype=torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward.default(
        *(grad, x.q, x.k, x.v, *saved, None, None, x.q.shape[2], x.k.shape[2], 0.0, x.is_causal),
        *(state, state),
        scale=x.scale,
    )


def efficient(
    x: Inputs, grad: Tensor, saved: tuple[Tensor, Tensor] | None, wants_bias: bool
) -> tuple[Tensor, ...]:
    """Also gives the gradient of the bias. It needs as many key heads as query heads."""
    bias = x.bias if x.bias is None else x.bias.expand(*x.q.shape[:3], -1)
    if saved is None:
        saved = aten._scaled_dot_product_efficient_attention.default(
            x.q, x.k, x.v, bias, True, 0.0, x.is_causal, scale=x.scale
        )[:2]
    grad, out = _in_order(grad, [0, 2, 1]), _in_order(saved[0], [0, 2, 1])
    lse = pad(saved[1], (0, -saved[1].shape[2] % 32), value=torch.inf)  # It reads whole tiles.
    seed = x.q.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_efficient_attention_backward.default(
        *(grad, x.q, x.k, x.v, bias, out, lse, seed, seed, 0.0, [True] * 3 + [wants_bias]),
        x.is_causal,
        scale=x.scale,
    )


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """`tensor`, dense and with its first three axes in this order in memory."""
    ordered = tensor.permute(*order, 3).contiguous()
    return ordered.permute(*map(order.index, range(3)), 3)
