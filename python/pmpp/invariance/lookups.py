"""The gradients of `embedding`, `index_select` and `gather`, which torch adds up with atomics."""

import functools
from typing import Any

import torch

from pmpp.core.sizes import is_one
from pmpp.core.unrouted import unrouted
from pmpp.invariance.routes import DTYPES, route
from pmpp.torch_private.checkpoints import is_in_backward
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


def _index_add(put: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    if not _adds_gradients(x) or alpha != 1 or index.dim() != 1:
        return NotImplemented
    return put(x, [*[None] * (dim % x.dim()), index], source, True)


def _scatter_add(put: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    # With one index along `dim`, as for a token's log-probability, nothing is added twice.
    if not _adds_gradients(x) or index.dim() != x.dim() or is_one(index.shape[dim]):
        return NotImplemented
    places = [
        torch.arange(size, device=x.device).view(size, *[1] * (x.dim() - 1 - axis))
        for axis, size in enumerate(index.shape)
    ]
    places[dim] = index
    return put(x, places, source[tuple(map(slice, index.shape))], True)


def _adds_gradients(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.dim() > 0 and is_in_backward()


# `index_put` sorts its indices, and then adds in their order.
route(aten.index_add.default)(functools.partial(_index_add, aten.index_put.default))
route(aten.index_add_.default)(functools.partial(_index_add, aten.index_put_.default))
route(aten.scatter_add.default)(functools.partial(_scatter_add, aten.index_put.default))
route(aten.scatter_add_.default)(functools.partial(_scatter_add, aten.index_put_.default))
