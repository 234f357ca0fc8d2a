"""Routes for the norm layers. Torch's kernels are invariant, but Inductor writes its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.reductions import reduce
from pmpp.invariance.routes import Level, Uncovered, require_dtype, route
from pmpp.torch_private.overrides import memory_format_of

aten = torch.ops.aten
Tensor = torch.Tensor


def _statistic(kind: str, x: Tensor, rank: int) -> Tensor:
    return reduce(kind, x, range(-rank, 0), keepdim=True, dtype=torch.float32)


def _standardise(x: Tensor, rank: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Over the last `rank` axes: the result, the mean and the inverse deviation, all in fp32."""
    shifted, first = _from_first(x, rank)
    mean = _statistic("mean", shifted, rank)
    scale = (_statistic("mean_square", shifted - mean, rank) + eps).rsqrt()
    return (shifted - mean) * scale, mean + first, scale


def _from_first(x: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """`x` less its first element over the last `rank` axes, and that element, in fp32.

    The mean of the differences is then rounded by far less than their spread.
    """
    first = x[(slice(None),) * (x.dim() - rank) + (slice(1),) * rank].float()
    return x - first, first


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = x if weight is None else x * weight.float()
    return (x if bias is None else x + bias.float()).to(dtype)


def _is_empty(x: Tensor) -> bool:
    require_dtype(x.dtype)
    return holds(x.numel() == 0)


@route(aten.native_layer_norm.default, level=Level.COMPILER)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    if _is_empty(x):
        return NotImplemented
    result, mean, scale = _standardise(x.contiguous(), len(shape), eps)
    return _affine(result, weight, bias, x.dtype), mean, scale


@route(aten._fused_rms_norm.default, level=Level.COMPILER)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    if _is_empty(x):
        return NotImplemented
    x, eps = x.contiguous(), torch.finfo(torch.float32).eps if eps is None else eps
    scale = (_statistic("mean_square", x, len(shape)) + eps).rsqrt()
    return _affine(x.float() * scale, weight, None, x.dtype), scale


@route(aten.native_group_norm.default, level=Level.COMPILER)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> Any:
    if _is_empty(x):
        return NotImplemented
    grouped = x.reshape(batch, groups, channels // groups * places)
    result, mean, scale = _standardise(grouped, 1, eps)
    weight, bias = (each if each is None else each.unsqueeze(1) for each in (weight, bias))
    result = _affine(result.view(batch, channels, places), weight, bias, x.dtype)
    result = result.view(x.shape).contiguous(memory_format=memory_format_of(x))
    return result, *(each.squeeze(2).to(x.dtype) for each in (mean, scale))


@route(aten.instance_norm.default, level=Level.COMPOSITE)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    uses_own_statistics: bool,
    momentum: float,
    eps: float,
    may_use_cudnn: bool,
) -> Any:
    """Torch makes it a batch norm over all samples' channels, whose kernel follows the batch."""
    if not uses_own_statistics or x.dim() < 3 or holds(math.prod(x.shape) == 0):
        return NotImplemented
    if running_mean is not None or running_var is not None:
        raise Uncovered("it tracks running statistics")
    require_dtype(x.dtype)
    axes = range(2, x.dim())
    wide = _from_first(x, len(axes))[0].contiguous()
    variance, mean = torch.var_mean(wide, tuple(axes), correction=0, keepdim=True)
    shape = (-1, *(1 for _ in axes))
    weight, bias = (each if each is None else each.view(shape) for each in (weight, bias))
    return _affine((wide - mean) * (variance + eps).rsqrt(), weight, bias, x.dtype)


@route(aten.batch_norm.default, level=Level.COMPOSITE)
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *others: Any
) -> Any:
    if training:
        raise Uncovered("in training it mixes the rows of the batch")
    return NotImplemented
