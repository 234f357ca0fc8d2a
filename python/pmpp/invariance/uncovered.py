"""Ops whose bits may follow the batch, and for which the mode has only a warning."""

from typing import Any

import torch

from pmpp.invariance.routes import Uncovered, is_exact, route

aten = torch.ops.aten


@route(aten.prod.default, aten.prod.dim_int, aten.cumprod.default, aten._logcumsumexp.default)
def _reduction(x: torch.Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    if is_exact(dtype or x.dtype):
        return NotImplemented
    raise Uncovered("pmpp has no kernel for it")


@route(
    aten._scaled_mm.default,
    aten._scaled_mm_v2.default,
    aten._scaled_grouped_mm.default,
    aten._weight_int4pack_mm.default,
    aten._weight_int8pack_mm.default,
    aten._cudnn_rnn.default,
    aten._masked_softmax.default,
    aten._cdist_forward.default,
    aten._euclidean_dist.default,
)
def _other(*args: Any, **kwargs: Any) -> Any:
    raise Uncovered("pmpp has no kernel for it")


@route(
    aten._native_multi_head_attention.default,
    aten._transformer_encoder_layer_fwd.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._flash_attention_forward.default,
    aten._efficient_attention_forward.default,
)
def _attention(*args: Any, **kwargs: Any) -> Any:
    """Reached from TorchScript, `vmap` and graphs that were traced with the mode off."""
    raise Uncovered("pmpp's scaled_dot_product_attention did not take the call")
