"""Routes for the ops that add at indices, which torch does with atomics, in any order.

Single elements go to `pmpp::_scatter_sum`. Whole rows go to `index_put`, which sorts its indices
and then adds in their order.
"""

import functools
import math
from typing import Any

import torch

from pmpp.core.sizes import holds, is_one
from pmpp.core.unrouted import unrouted
from pmpp.invariance.forms import route_out
from pmpp.invariance.routes import Uncovered, is_exact, route
from pmpp.ops.scatter.op import DTYPES, MOST_TERMS, fits
from pmpp.torch_private.checkpoints import is_in_backward
from pmpp.torch_private.overrides import is_traced

aten = torch.ops.aten
Tensor = torch.Tensor

#: torch's kernel uses atomics only if there are over 30 indices for each row of the table.
_MOST_INDICES_PER_ROW = 24
#: It also needs a table too small to fill the GPU, which no table of this many rows is.
_ENOUGH_ROWS = 4096
#: For rows of fewer elements, sorting their indices costs more than adding them one by one.
_LEAST_ROW = 32
#: Sorting a term takes about as much time and memory as this many elements of the result do.
_SORT_COST = 8


@route(aten.embedding_dense_backward.default)
def embedding_backward(grad: Tensor, indices: Tensor, rows: int, *options: Any) -> Any:
    """Gives a small table more rows. A compiled graph calls the op whole, and so comes here too."""
    if is_traced(grad):
        return NotImplemented
    wanted = min(indices.numel() // _MOST_INDICES_PER_ROW, _ENOUGH_ROWS)
    if rows >= wanted:
        return NotImplemented
    with unrouted():
        return aten.embedding_dense_backward.default(grad, indices, wanted, *options)[:rows].clone()


def _is_served(x: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    """Whether the order of the sums matters, and torch has no error for these kinds of tensors."""
    return (
        not is_exact(x.dtype)
        and -x.dim() <= dim < x.dim() == source.dim()
        and index.dtype in (torch.int32, torch.int64)
        and (source.dtype, source.device, index.device) == (x.dtype, x.device, x.device)
        and not holds(index.numel() == 0)
    )


def _sorted(x: Tensor, dim: int, places: list[Any], source: Tensor, in_place: bool) -> Tensor:
    # `index_put` would count a negative index from the end, where these ops refuse one.
    places[dim] = places[dim].masked_fill(places[dim] < 0, x.shape[dim])
    if in_place:
        return aten.index_put_.default(x, places, source, True)
    return aten.index_put.default(x.contiguous(), places, source, True)


def _summed(x: Tensor, dim: int, index: Tensor, source: Tensor, in_place: bool) -> Tensor:
    # A gradient may follow the sizes, so the few terms of a large one are sorted.
    is_sparse = is_in_backward() and holds(index.numel() * _SORT_COST < x.numel())
    if x.dtype in DTYPES and not is_sparse and not holds(index.shape[dim] > MOST_TERMS):
        result = torch.ops.pmpp._scatter_sum.default(x.contiguous(), index, source, dim=dim)
        return x.copy_(result) if in_place else result
    places = [
        torch.arange(size, device=x.device).view(size, *[1] * (x.dim() - 1 - axis))
        for axis, size in enumerate(index.shape)
    ]
    places[dim] = index
    return _sorted(x, dim, places, source, in_place)


def _index_add(
    in_place: bool, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1
) -> Any:
    if not _is_served(x, dim, index, source) or index.dim() != 1:
        return NotImplemented
    dim, shape = dim % x.dim(), [*x.shape]
    shape[dim] = index.shape[0]
    if any(holds(given != wanted) for given, wanted in zip(source.shape, shape, strict=True)):
        return NotImplemented
    source, row = source if holds(alpha == 1) else source * alpha, shape[dim + 1 :]
    if holds(math.prod(row) < _LEAST_ROW):
        return _summed(x, dim, index[(..., *[None] * len(row))].expand(shape), source, in_place)
    return _sorted(x, dim, [*[None] * dim, index], source, in_place)


def _scatter(
    in_place: bool,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str = "sum",
    include_self: bool = True,
) -> Any:
    if not (_is_served(x, dim, index, source) and fits(x, dim := dim % x.dim(), index)):
        return NotImplemented
    is_cut = not any(holds(n > m) for n, m in zip(index.shape, source.shape, strict=True))
    # With one index along `dim`, as for a token's log-probability, nothing is added twice.
    if not is_cut or (is_one(index.shape[dim]) and reduce != "mean"):
        return NotImplemented
    if reduce in ("prod", "multiply"):
        raise Uncovered("pmpp has no kernel for its products")
    if reduce not in ("sum", "add", "mean"):
        return NotImplemented
    source = source[tuple(map(slice, index.shape))]
    if include_self and reduce != "mean":
        return _summed(x, dim, index, source, in_place)
    result = _summed(x if include_self else x.scatter(dim, index, 0), dim, index, source, False)
    if reduce == "mean":
        counts = x.new_full(x.shape, include_self, dtype=torch.int32)
        counts = counts.scatter_add(dim, index, counts.new_ones(()).expand(index.shape))
        result = (result.to(torch.promote_types(x.dtype, torch.float32)) / counts.clamp_min(1)).to(
            x.dtype
        )
    return x.copy_(result) if in_place else result


for _function, _plain, _in_place, _out in (
    (_index_add, aten.index_add.default, aten.index_add_.default, aten.index_add.out),
    (_scatter, aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_add.out),
    (_scatter, aten.scatter_reduce.two, aten.scatter_reduce_.two, aten.scatter_reduce.two_out),
    (_scatter, aten.scatter.reduce, aten.scatter_.reduce, aten.scatter.reduce_out),
):
    route_out(_out, route(_plain)(functools.partial(_function, False)))
    route(_in_place)(functools.partial(_function, True))
