"""`_scatter_sum`: `scatter_add` whose sums are the same in any order. It runs below autograd."""

from typing import NamedTuple

import torch

from pmpp.core.checks import common_device, require_dtype, require_shape
from pmpp.core.geometry import Axis, collapse
from pmpp.core.op import Op, Result
from pmpp.core.sizes import contiguous_strides, holds
from pmpp.core.triton import Triton

NAME = "_scatter_sum"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: The most terms in a sum, beyond which its integer could overflow.
MOST_TERMS = 1 << 24

Tensor = torch.Tensor


class ScatterProblem(NamedTuple):
    elements: int
    #: The size and the stride of the result's axis that the indices choose along.
    bound: int
    step: int
    #: With the strides of `source`, of `index` and of the result.
    axes: tuple[Axis, ...]


def fits(x: Tensor, dim: int, index: Tensor) -> bool:
    """Whether `index` has `x`'s rank, and is no larger along any axis but `dim`."""
    sizes = enumerate(zip(index.shape, x.shape, strict=False))
    return index.dim() == x.dim() and not any(at != dim and holds(n > m) for at, (n, m) in sizes)


def check(x: Tensor, index: Tensor, source: Tensor, *, dim: int) -> Result:
    device = common_device(NAME, x=x, index=index, source=source)
    require_dtype(NAME, "x", x.dtype, DTYPES)
    require_dtype(NAME, "index", index.dtype, (torch.int32, torch.int64))
    require_dtype(NAME, "source", source.dtype, [x.dtype])
    require_shape(NAME, "source", source, index.shape)
    is_fit = 0 <= dim < x.dim() and fits(x, dim, index) and x.is_contiguous()
    if not is_fit or holds(index.shape[dim] > MOST_TERMS):
        raise ValueError(
            f"pmpp.{NAME}: x has shape {tuple(x.shape)} and strides {x.stride()}, index has shape "
            f"{tuple(index.shape)}, and dim is {dim}; x must be contiguous, and index no larger "
            f"than x, except for up to {MOST_TERMS} entries along dim"
        )
    return Result(tuple(x.shape), contiguous_strides(x.shape), x.dtype, device)


def formula(x: Tensor, index: Tensor, source: Tensor, *, dim: int) -> Tensor:
    return x.double().scatter_add(dim, index, source.double()).to(x.dtype)


def describe(out: Tensor, x: Tensor, index: Tensor, source: Tensor, *, dim: int) -> ScatterProblem:
    steps = [step * (axis != dim) for axis, step in enumerate(out.stride())]
    axes = collapse(index.shape, source.stride(), index.stride(), steps) or (Axis(1, (0, 0, 0)),)
    return ScatterProblem(out.numel(), out.shape[dim], out.stride(dim), axes)


def _triton() -> Triton:
    from pmpp.triton_ops.scatter.kernels import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor x, Tensor index, Tensor source",
    options="int dim",
    check=check,
    formula=formula,
    describe=describe,
    triton=_triton,
)
