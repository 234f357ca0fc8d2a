"""The private op behind the invariance mode's reductions. It runs below autograd."""

import torch

from pmpp.core.checks import require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import contiguous_strides, holds
from pmpp.ops.reduce import cuda
from pmpp.ops.reduce.formula import formula
from pmpp.problems.reduce import ELEMENTWISE, KINDS, describe

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check(
    x: torch.Tensor, *, kind: str, dim: int, keepdim: bool, widen: bool, parameter: float, axes: int
) -> Result:
    require_dtype("_reduce", "x", x.dtype, DTYPES)
    if kind not in KINDS:
        raise ValueError(f"pmpp._reduce: kind is {kind!r}; it must be one of {tuple(KINDS)}")
    if not 0 <= dim < x.dim() or holds(x.shape[dim] == 0):
        raise ValueError(
            f"pmpp._reduce: dim is {dim}, which is no axis with elements of x, "
            f"of shape {tuple(x.shape)}"
        )
    shape, most = tuple(x.shape), 1 if kind in ELEMENTWISE else x.dim() - dim
    if not 1 <= axes <= most or any(holds(size == 0) for size in shape[dim : dim + axes]):
        raise ValueError(
            f"pmpp._reduce: axes is {axes}; for {kind!r} at dim {dim} of shape {shape} it must be "
            f"from 1 to {most}, and cover only axes with elements"
        )
    if kind not in ELEMENTWISE:
        shape = (*shape[:dim], *(1,) * axes * keepdim, *shape[dim + axes :])
    return Result(shape, contiguous_strides(shape), torch.float32 if widen else x.dtype, x.device)


OP = Op(
    name="_reduce",
    tensors="Tensor x",
    # It reduces `axes` consecutive axes, from `dim` on. `widen` asks for the result in fp32, and
    # `KINDS` says what `parameter` means.
    options=(
        "str kind, int dim, bool keepdim=False, bool widen=False, float parameter=0.0, int axes=1"
    ),
    check=check,
    formula=formula,
    describe=describe,
    cuda=lambda problem, card: cuda.plan(problem, card),
    kernels="reduce",
)
