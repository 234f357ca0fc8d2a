"""The dispatch of a mixture of experts: copies each token to a row for each of its experts.

From `x` (T, H) and the top-k `index` (T, C) come the T × C rows sorted by expert, the experts'
offsets, and `places`, the row of each choice. Indices out of range get the rows past the last
offset.
"""

from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.rules import Rules, Tensors
from pmpp.core.sizes import agree, contiguous_strides
from pmpp.ops.matmul.op import CPU_DTYPES, GPU_DTYPES
from pmpp.ops.routing import cuda
from pmpp.problems.routing import Matrix, SpreadProblem

NAME = "_spread_tokens"


def _check(x: torch.Tensor, index: torch.Tensor, *, experts: int) -> tuple[Result, ...]:
    device = common_device(NAME, x=x, index=index)
    require_dtype(NAME, "x", x.dtype, GPU_DTYPES if x.is_cuda else CPU_DTYPES)
    require_dtype(NAME, "index", index.dtype, (torch.int64,))
    if x.dim() != 2 or index.dim() != 2 or not agree(x.shape[0], index.shape[0]):
        raise ValueError(
            f"pmpp.{NAME}: x has shape {tuple(x.shape)} and index {tuple(index.shape)}; "
            "they must be matrices with a row for each token"
        )
    if experts < 1:
        raise ValueError(f"pmpp.{NAME}: experts is {experts}; it must be at least 1")
    shapes = (index.numel(), x.shape[1]), (experts,), tuple(index.shape)
    kinds = zip(shapes, (x.dtype, torch.int32, torch.int32), strict=True)
    return tuple(Result(shape, contiguous_strides(shape), dtype, device) for shape, dtype in kinds)


def _formula(x: torch.Tensor, index: torch.Tensor, *, experts: int) -> tuple[torch.Tensor, ...]:
    chosen, order = index.where(index >= 0, experts).clamp(max=experts).flatten().sort(stable=True)
    each = torch.arange(experts, device=x.device)
    offsets = torch.searchsorted(chosen, each, right=True, out_int32=True)
    return x[order // max(index.shape[1], 1)], offsets, order.argsort().int().view(index.shape)


def _save(ctx: Any, call: Call, results: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(results[2])
    ctx.backend = call.backend


def _backward(ctx: Any, grad: torch.Tensor, *integers: None) -> Tensors:
    (places,) = ctx.saved_tensors
    ones = grad.new_ones(()).expand(places.shape)
    return torch.ops.pmpp._combine_rows.default(grad, places, ones, backend=ctx.backend), None


OP = Op(
    name=NAME,
    tensors="Tensor x, Tensor index",
    options="int experts",
    results=3,
    check=_check,
    formula=_formula,
    describe=lambda out, x, index, experts: SpreadProblem(Matrix.of(x), Matrix.of(index), experts),
    cuda=cuda.plan_spread,
    kernels="routing",
    rules=Rules(_save, _backward),
    formula_is_exact=True,
)
