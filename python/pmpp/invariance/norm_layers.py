"""Routes for the norm layers whose torch kernel follows the batch."""

import functools
import math
from typing import Any

import torch

from pmpp.core.geometry import VECTOR_BYTES
from pmpp.core.sizes import holds
from pmpp.invariance.routes import Level, Uncovered, require_dtype, route
from pmpp.torch_private.overrides import handles_own_ops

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
    axes = tuple(range(2, x.dim()))
    scale, shift = (t if t is None else t.view(-1, *[1] * len(axes)) for t in (weight, bias))
    if x.dtype == torch.float32:
        # Less its first element, a channel has a mean that is rounded by far less than its spread.
        result = (x - x[(slice(None),) * 2 + (slice(1),) * len(axes)]).contiguous()
        variance, mean = torch.var_mean(result, axes, correction=0, keepdim=True)
        scale = (variance + eps).rsqrt() * (1 if scale is None else scale)
        shift = (0 if shift is None else shift) - mean * scale
    else:
        result = torch.layer_norm(x, x.shape[2:], eps=eps)
        if scale is None and shift is None:
            return result
        scale, shift = (x.new_full((), n) if t is None else t for t, n in ((scale, 1), (shift, 0)))
    is_recorded = any(each.requires_grad for each in (result, scale, shift))
    return torch.addcmul(shift, result, scale, out=None if is_recorded else result).to(x.dtype)


def _aligned(op: Any, x: Tensor, *args: Any) -> Any:
    """torch sums in another order if its input is misaligned, unless it has to copy that input."""
    if x.is_nested or handles_own_ops(x) or x.layout != torch.strided:
        return NotImplemented
    if holds(x.storage_offset() * x.element_size() % VECTOR_BYTES == 0) or not x.is_contiguous():
        return NotImplemented
    # The compiler would drop a plain copy.
    return op(torch.constant_pad_nd(x.view(-1), (0, 1))[:-1].view(x.shape), *args)


for _op in aten.layer_norm.default, aten.rms_norm.default:
    route(_op, level=Level.COMPOSITE)(functools.partial(_aligned, _op))
