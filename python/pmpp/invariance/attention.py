"""The route for `scaled_dot_product_attention`: it brings any call to the form of pmpp's op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from pmpp.core.sizes import broadcast, holds, is_one
from pmpp.invariance.routes import DTYPES, Level, Uncovered, route
from pmpp.ops.attention.op import MOST_SIZE, SIZE_STEP
from pmpp.torch_private.overrides import handles_own_ops

Tensor = torch.Tensor


@route(torch.ops.aten.scaled_dot_product_attention.default, level=Level.COMPOSITE)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if reason := why_not(query, key, value, attn_mask, dropout_p, scale, enable_gqa):
        raise Uncovered(reason)
    return attend(query, key, value, attn_mask, scale, enable_gqa, is_causal=is_causal)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    enable_gqa: bool,
    **band: bool,
) -> Any:
    """Takes any number of axes, and broadcasts them as torch does."""
    if any(holds(x.numel() == 0) for x in (query, key, value)):
        return NotImplemented
    outer = _outer_shape(query, key, value, enable_gqa)
    assert outer is not None
    *batch, heads = outer or (1,)
    # A broadcast head is a group too. The op takes one count for keys and values.
    counts = [_heads(key), _heads(value)]
    key_heads = counts[0] if holds(counts[0] == counts[1]) else heads
    q = _as_four_axes(query, batch, heads)
    k, v = _as_four_axes(key, batch, key_heads), _as_four_axes(value, batch, key_heads)
    if mask is not None and len(batch) > 1:
        mask = _as_four_axes(mask, batch, _heads(mask))
    result = attend_heads(q, k, v, mask, scale, **band)[0]
    return result if len(outer) == 2 else result.reshape(*outer, *result.shape[2:])


def attend_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """pmpp's op, for any scale and for heads of any size up to its largest."""
    size, value_size = q.shape[3], v.shape[3]
    if scale is None:
        scale = 1 / math.sqrt(size)
    elif scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if missing := -int(size) % SIZE_STEP:
        q, k = pad(q, (0, missing)), pad(k, (0, missing))
    if missing := -int(value_size) % SIZE_STEP:
        v = pad(v, (0, missing))
    result, lse = torch.ops.pmpp._attention.default(q, k, v, mask, scale=scale, **options)
    return result[..., :value_size] if missing else result, lse


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The casts that autocast gives the operands of torch's attention."""
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(x.to(dtype) if x.dtype in DTYPES else x for x in tensors)


def why_not(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
) -> str | None:
    """Why the call is left to torch, as a clause. That includes all bad input."""
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if dropout_p != 0:
        return "it has dropout"
    if query.dtype not in DTYPES:
        return f"its dtype is {query.dtype}"
    if any(x.is_nested or x.layout != torch.strided for x in tensors):
        return "its tensors are not dense"
    if any(map(handles_own_ops, tensors)):
        return "its tensors are of a subclass"
    if not query.dtype == key.dtype == value.dtype or len({x.device for x in tensors}) > 1:
        return "its tensors differ in dtype or device"
    if mask is not None and mask.dtype not in (torch.bool, query.dtype, torch.float32):
        return f"its mask is {mask.dtype}"
    if scale is not None and not abs(scale) <= torch.finfo(torch.float32).max:
        return f"its scale is {scale}"
    if not _fit(query, key, value, mask, enable_gqa):
        return "its shapes do not fit"
    if key.shape[-1] > MOST_SIZE or value.shape[-1] > MOST_SIZE:
        return f"its heads have more than {MOST_SIZE} columns"
    return None


def _fit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    if min(query.dim(), key.dim(), value.dim()) < 2 + enable_gqa:
        return False
    if holds(query.shape[-1] != key.shape[-1]) or holds(key.shape[-2] != value.shape[-2]):
        return False
    outer = _outer_shape(query, key, value, enable_gqa)
    if outer is None or mask is None:
        return outer is not None
    scores = (*outer, query.shape[-2], key.shape[-2])
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return mask.dim() <= len(scores) and not any(
        holds(own != full) for own, full in pairs if not is_one(own)
    )


def _outer_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[int] | None:
    """The result's shape up to its heads; None if the tensors have none in common."""
    outer = list(query.shape[:-2])
    for tensor in (key, value):
        own = list(tensor.shape[:-2])
        if enable_gqa:
            if holds(own[-1] == 0) or holds(outer[-1] % own[-1] != 0):
                return None
            own[-1] = 1
        outer = [1] * (len(own) - len(outer)) + outer
        for axis in range(-len(own), 0):
            if (size := broadcast(outer[axis], own[axis])) is None:
                return None
            outer[axis] = size
    return outer


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _as_four_axes(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    own = _heads(tensor)
    if not (is_one(own) or holds(own == heads)):
        tensor = tensor.repeat_interleave(heads // own, -3)
    shape = (*(batch or (1,)), heads, *(1, 1, *tensor.shape)[-2:])
    if tensor.dim() != len(shape) or not all(map(_is_same, tensor.shape, shape)):
        tensor = tensor.expand(shape)
    return tensor.flatten(0, -4) if len(batch) > 1 else tensor


def _is_same(first: int, second: int) -> bool:
    return holds(first == second)
