"""Routes for the norm layers whose torch kernel follows the batch."""

import math
from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.routes import Level, Uncovered, require_dtype, route

aten = torch.ops.aten
Tensor = torch.Tensor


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
    # Less its first element, a channel has a mean that is rounded by far less than its spread.
    first = x[(slice(None), slice(None), *[slice(1)] * len(axes))]
    wide = (x - first.float()).contiguous()
    variance, mean = torch.var_mean(wide, tuple(axes), correction=0, keepdim=True)
    shape = (-1, *(1 for _ in axes))
    result = (wide - mean) * (variance + eps).rsqrt()
    result = result if weight is None else result * weight.view(shape).float()
    return (result if bias is None else result + bias.view(shape).float()).to(x.dtype)
