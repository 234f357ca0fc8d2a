"""Routes for the ops whose kernel torch chooses by an image's memory format.

torch guesses that format from the strides, and may guess otherwise for a batch of one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pmpp.invariance.routes import Level, Uncovered, is_exact, require_dtype, route
from pmpp.ops.batch_norm.op import is_dense
from pmpp.torch_private.overrides import memory_format_of

aten = torch.ops.aten
Tensor = torch.Tensor


@route(aten.batch_norm.default, level=Level.COMPOSITE)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    may_use_cudnn: bool,
) -> Any:
    if training:
        raise Uncovered("in training it mixes the rows of the batch")
    require_dtype(x.dtype)
    if not is_dense(x):
        x = x.contiguous(memory_format=memory_format_of(x))
    try:
        return torch.ops.pmpp._batch_norm.default(x, mean, variance, weight, bias, eps=eps)
    except (TypeError, ValueError) as refusal:
        raise Uncovered(str(refusal)) from None


def _contiguously(op: Any, x: Tensor, *args: Any) -> Any:
    """Runs torch's kernel for contiguous images, and gives the result the input's format."""
    if is_exact(x.dtype) or (layout := memory_format_of(x)) == torch.contiguous_format:
        return NotImplemented
    result = op(x.clone(memory_format=torch.contiguous_format), *args)
    if isinstance(result, Tensor):
        return result.clone(memory_format=layout)
    return result[0].clone(memory_format=layout), *result[1:]


def _resize(
    op: Any, x: Tensor, sizes: Sequence[int] | None, align: bool, scales: Sequence[float] | None
) -> Any:
    """What `interpolate` calls, as torch's eager kernel passes it on."""
    given = sizes if scales is None else scales if sizes is None else None
    if given is None or len(given) != x.dim() - 2:
        return NotImplemented
    if scales is not None:
        sizes = [torch.sym_int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    return op(x, sizes, align, *(scales or ()))


for _op in aten._adaptive_avg_pool2d.default, aten.native_group_norm.default:
    route(_op)(functools.partial(_contiguously, _op))

# torch's tracer takes these apart at the autograd key, into an arithmetic that is not the kernels'.
for _packet in (
    *(aten.upsample_linear1d, aten.upsample_bilinear2d),
    *(aten.upsample_bicubic2d, aten.upsample_trilinear3d),
):
    route(_packet.vec, level=Level.COMPOSITE)(functools.partial(_resize, _packet.default))
    route(_packet.default, level=Level.COMPOSITE)(functools.partial(_contiguously, _packet.default))
