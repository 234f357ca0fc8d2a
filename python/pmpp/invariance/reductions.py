"""Routes for the reductions whose order, in torch, follows the shape and alignment of a tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.forms import route_in_place, route_out
from pmpp.invariance.native import has_library
from pmpp.invariance.routes import DTYPES, Level, is_exact, require_dtype, route
from pmpp.ops.reduce.stage import MAX_RANK, MAX_ROW_RANK

aten = torch.ops.aten
Tensor = torch.Tensor
#: None and no axes both mean all of them.
Dims = Sequence[int] | None


def reduce(
    kind: str,
    x: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    parameter: float = 0.0,
) -> Any:
    """One of `ops.reduce`'s kinds. Several axes are summed in turn, the first one first."""
    dtype = dtype or x.dtype
    axes = _axes(x, dims)
    if is_exact(dtype) or not axes or holds(x.numel() == 0):
        return NotImplemented
    require_dtype(x.dtype if x.is_complex() else dtype)
    if dtype != torch.float32 or x.dtype not in DTYPES:
        x = x.to(dtype)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    dim, count, is_moved = axes[0], len(axes), axes[-1] - axes[0] >= len(axes)
    if is_moved:
        dim = x.dim() - count
        x = x.permute(*(axis for axis in range(x.dim()) if axis not in axes), *axes)
    if x.dim() > MAX_RANK:  # In a dense copy, the kept axes on either side merge.
        x = x.contiguous()
    if (excess := count - MAX_ROW_RANK) > 0:
        x, count, is_moved = x.flatten(dim, dim + excess), count - excess, True
    result = torch.ops.pmpp._reduce.default(
        x,
        kind=kind,
        dim=dim,
        axes=count,
        keepdim=keepdim,
        widen=dtype != x.dtype,
        parameter=parameter,
        backend=_backend(x.device),
    )
    return aten._unsafe_view(result, shape) if keepdim and is_moved else result


def _backend(device: torch.device) -> str:
    """Where the CUDA library cannot be built, the formula sums in the same order, more slowly."""
    return "torch" if device.type == "cuda" and not has_library("cuda") else "auto"


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """Sorted. Empty for a scalar, and for `dims` that torch refuses."""
    if not dims:
        return list(range(x.dim()))
    axes = {dim % x.dim() for dim in dims if -x.dim() <= dim < x.dim()}
    return sorted(axes) if len(axes) == len(dims) else []


total, mean = partial(reduce, "sum"), partial(reduce, "mean")
route(aten.sum.dim_IntList)(total)
route(aten.sum.default, level=Level.COMPILER)(total)
route(aten.mean.dim)(mean)
route(aten.mean.default, level=Level.COMPILER)(mean)


@route(aten.nansum.default)
def nansum(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_exact(x.dtype):
        return NotImplemented
    require_dtype(x.dtype)
    return reduce("nansum", x, *args, **kwargs)


def _spread(
    kind: str, x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = 1 if correction is None else correction
    if holds(math.prod(x.shape[axis] for axis in _axes(x, dims)) <= correction):
        return NotImplemented  # Torch warns, and gives NaN or infinity.
    return reduce(kind, x, dims, keepdim, parameter=float(correction))


def _with_mean(spread: Callable[..., Any], x: Tensor, dims: Dims = None, **options: Any) -> Any:
    result = spread(x, dims, **options)
    if result is NotImplemented:
        return result
    return result, mean(x, dims, options.get("keepdim", False))


var, std = partial(_spread, "var"), partial(_spread, "std")
route(aten.var.correction)(var)
route(aten.std.correction)(std)
route(aten.var_mean.correction)(partial(_with_mean, var))
route(aten.std_mean.correction)(partial(_with_mean, std))


@route(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor,
    power: Any = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    narrows = dtype is not None and torch.promote_types(x.dtype, dtype) != dtype
    if is_exact(x.dtype) or narrows or isinstance(power, complex) or math.isinf(power):
        return NotImplemented  # An error, or a maximum.
    require_dtype(x.dtype)
    kind = {0: "norm0", 1: "norm1", 2: "norm2"}.get(power, "norm")
    return reduce(kind, x, dims, keepdim, dtype=dtype, parameter=float(power))


@route(aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def norm(x: Tensor, power: Any = None, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """Unlike `vector_norm`, it may narrow."""
    x = x.to(dtype) if dtype is not None and x.is_floating_point() else x
    return vector_norm(x, 2 if power is None else power, *args)


route(aten.norm.Scalar, aten.norm.ScalarOpt_dtype, level=Level.COMPILER)(norm)


@route(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Any:
    return reduce("logsumexp", x, dims, keepdim) if dims else NotImplemented


def _normalise(kind: str, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if half_to_float and x.dtype != torch.float16:
        return NotImplemented
    return reduce(kind, x, [dim], dtype=torch.float32 if half_to_float else None)


softmax, log_softmax = partial(_normalise, "softmax"), partial(_normalise, "log_softmax")
route(aten._softmax.default)(softmax)
route(aten._log_softmax.default)(log_softmax)


@route(aten._safe_softmax.default, level=Level.COMPILER)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    result = reduce("softmax", x, [dim], dtype=dtype)
    if result is NotImplemented:
        return result
    return result.masked_fill(x.isneginf().all(dim, keepdim=True), 0)


@route(aten.cumsum.default)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return reduce("cumsum", x, [dim], dtype=dtype)


route_in_place(aten.cumsum_.default, cumsum)
for _out, _plain, _sets_dtype in (
    (aten.sum.IntList_out, total, True),
    (aten.mean.out, mean, True),
    (aten.nansum.out, nansum, True),
    (aten.cumsum.out, cumsum, True),
    (aten.var.correction_out, var, False),
    (aten.std.correction_out, std, False),
    (aten.linalg_vector_norm.out, vector_norm, False),
    (aten.norm.out, norm, False),
    (aten.norm.dtype_out, norm, False),
    (aten.logsumexp.out, logsumexp, False),
    (aten._softmax.out, softmax, False),
    (aten._log_softmax.out, log_softmax, False),
):
    route_out(_out, _plain, _sets_dtype)
