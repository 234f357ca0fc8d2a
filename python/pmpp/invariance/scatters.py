"""Routes for the ops that add at indices, which torch does with atomics, in any order.

`index_put` sorts its indices, and then adds in their order.
"""

import functools
from typing import Any

import torch

from pmpp.core.sizes import holds, is_one
from pmpp.core.unrouted import unrouted
from pmpp.invariance.forms import route_out
from pmpp.invariance.routes import Uncovered, is_exact, route
from pmpp.torch_private.overrides import is_traced

aten = torch.ops.aten
Tensor = torch.Tensor

#: torch's kernel uses atomics only if there are over 30 indices for each row of the table.
_MOST_INDICES_PER_ROW = 24
#: It also needs a table too small to fill the GPU, which no table of this many rows is.
_ENOUGH_ROWS = 4096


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


def _unwrapped(index: Tensor, size: int) -> Tensor:
    """`index_put` would count a negative index from the end. These ops refuse one."""
    return index.masked_fill(index < 0, size)


def _index_add(put: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    if not _is_served(x, dim, index, source) or index.dim() != 1:
        return NotImplemented
    shape = [*x.shape]
    shape[dim] = index.shape[0]
    if any(holds(given != wanted) for given, wanted in zip(source.shape, shape, strict=True)):
        return NotImplemented
    places = [*[None] * (dim % x.dim()), _unwrapped(index, x.shape[dim])]
    return put(x, places, source if holds(alpha == 1) else source * alpha)


def _scatter_add(put: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    # With one index along `dim`, as for a token's log-probability, nothing is added twice.
    if not _is_served(x, dim, index, source) or index.dim() != x.dim() or is_one(index.shape[dim]):
        return NotImplemented
    dim, places = dim % x.dim(), []
    for axis, size in enumerate(index.shape):
        if holds(size > source.shape[axis]) or (axis != dim and holds(size > x.shape[axis])):
            return NotImplemented
        places.append(torch.arange(size, device=x.device).view(size, *[1] * (x.dim() - 1 - axis)))
    places[dim] = _unwrapped(index, x.shape[dim])
    return put(x, places, source[tuple(map(slice, index.shape))])


def _scatter_reduce(
    put: Any,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    if reduce in ("prod", "multiply") and not is_exact(x.dtype):
        raise Uncovered("pmpp has no kernel for its products")
    if reduce not in ("sum", "add", "mean"):
        return NotImplemented

    def put_and_finish(x: Tensor, places: list[Tensor], source: Tensor) -> Tensor:
        result = _put(x if include_self else x.index_put(places, x.new_zeros(())), places, source)
        if reduce == "mean":
            counts = x.new_full(x.shape, include_self, dtype=torch.int32)
            result = result / _put(counts, places, counts.new_ones(())).clamp_min(1)
        return result if put is _put else x.copy_(result)

    return _scatter_add(
        put if include_self and reduce != "mean" else put_and_finish, x, dim, index, source
    )


def _put(x: Tensor, places: list[Any], source: Tensor) -> Tensor:
    return aten.index_put.default(x.contiguous(), places, source, True)


def _put_in_place(x: Tensor, places: list[Any], source: Tensor) -> Tensor:
    return aten.index_put_.default(x, places, source, True)


for _function, _plain, _in_place, _out in (
    (_index_add, aten.index_add.default, aten.index_add_.default, aten.index_add.out),
    (_scatter_add, aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_add.out),
    (
        _scatter_reduce,
        aten.scatter_reduce.two,
        aten.scatter_reduce_.two,
        aten.scatter_reduce.two_out,
    ),
    (_scatter_reduce, aten.scatter.reduce, aten.scatter_.reduce, aten.scatter.reduce_out),
):
    route_out(_out, route(_plain)(functools.partial(_function, _put)))
    route(_in_place)(functools.partial(_function, _put_in_place))
