"""`_batch_norm`: batch norm in eval, with one arithmetic for both memory formats."""

import math

import torch

from pmpp.core.checks import common_device, require_dtype, require_shape
from pmpp.core.formula_rules import FORMULA_RULES
from pmpp.core.op import Op, Result
from pmpp.core.triton import Triton
from pmpp.ops.convolution.op import DTYPES

NAME = "_batch_norm"

Tensor = torch.Tensor


def is_dense(x: Tensor) -> bool:
    """Whether `x` is contiguous, or an image whose channels come last."""
    if x.is_contiguous() or x.dim() not in (4, 5):
        return x.is_contiguous()
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.is_contiguous(memory_format=layout)


def check(x: Tensor, *others: Tensor | None, eps: float) -> Result:
    vectors = dict(zip(("mean", "variance", "weight", "bias"), others, strict=True))
    device = common_device(NAME, x=x, **vectors)
    require_dtype(NAME, "x", x.dtype, DTYPES)
    if x.dim() < 2 or not is_dense(x):
        raise ValueError(
            f"pmpp.{NAME}: x has shape {tuple(x.shape)} and strides {x.stride()}; "
            "it must have an axis of channels, and be contiguous or channels-last"
        )
    for name, vector in vectors.items():
        if vector is not None:
            require_dtype(NAME, name, vector.dtype, dict.fromkeys((x.dtype, torch.float32)))
            require_shape(NAME, name, vector, x.shape[1:2])
    return Result(tuple(x.shape), x.stride(), x.dtype, device)


def formula(x: Tensor, *vectors: Tensor | None, eps: float) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    mean, variance, weight, bias = (v if v is None else v.float().view(shape) for v in vectors)
    assert mean is not None and variance is not None
    scale = (variance + eps).rsqrt()
    result = (x - mean) * (scale if weight is None else scale * weight)
    return (result if bias is None else result + bias).to(x.dtype)


def describe(out: Tensor, x: Tensor, *vectors: Tensor | None, eps: float) -> tuple[int, ...]:
    """The elements, the channels, a channel's adjacent elements, and the vectors' strides."""
    plane = math.prod(x.shape[2:]) if x.is_contiguous() else 1
    return x.numel(), x.shape[1], plane, *(0 if v is None else v.stride(0) for v in vectors)


def _triton() -> Triton:
    from pmpp.triton_ops.batch_norm.kernel import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor x, Tensor mean, Tensor variance, Tensor? weight=None, Tensor? bias=None",
    options="float eps=1e-05",
    check=check,
    formula=formula,
    describe=describe,
    triton=_triton,
    rules=FORMULA_RULES,
)
