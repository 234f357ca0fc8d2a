"""The route for `topk`, whose order among equal values follows torch's choice of kernel."""

from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.routes import route

aten = torch.ops.aten

#: From this `k` on, torch 2.16 has another kernel for sorted results of more rows than SMs.
_LEAST_K = 16


@route(aten.topk.default)
def topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> Any:
    if not (is_sorted and largest and holds(k >= _LEAST_K)):
        return NotImplemented
    values, indices = aten.topk.default(x, k, dim, True, False)
    values, order = values.sort(dim=dim, descending=True, stable=True)
    return values, indices.gather(dim, order)
