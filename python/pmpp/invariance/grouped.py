"""The route for torch's grouped product."""

from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.forms import route_out
from pmpp.invariance.routes import Uncovered, require_alike, route

Tensor = torch.Tensor


@route(torch.ops.aten._grouped_mm.default)
def grouped_mm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """The offsets divide the rows of `a`, the columns of `b`, or K if both are matrices."""
    require_alike(a, b)
    if bias is not None or out_dtype not in (None, a.dtype) or not _fit(a, b, offsets):
        raise Uncovered("of its arguments")
    if a.dim() == b.dim() == 3:
        return torch.ops.pmpp.matmul.default(a, b)
    if a.dim() == b.dim():
        return torch.ops.pmpp._grouped_over_k.default(a, b, offsets)
    if a.dim() == 2:
        return torch.ops.pmpp.grouped_matmul.default(a, b, offsets)
    return torch.ops.pmpp.grouped_matmul.default(b.t(), a.mT, offsets).t().contiguous()


if "out" in torch.ops.aten._grouped_mm.overloads():  # Newer than torch 2.11.
    route_out(torch.ops.aten._grouped_mm.out, grouped_mm)


def _fit(a: Tensor, b: Tensor, offsets: Tensor | None) -> bool:
    if a.dim() not in (2, 3) or b.dim() not in (2, 3) or holds(a.shape[-1] != b.shape[-2]):
        return False
    counts = [x.shape[0] for x in (a, b) if x.dim() == 3]
    if offsets is not None:
        if (offsets.dim(), offsets.dtype, offsets.device) != (1, torch.int32, a.device):
            return False
        counts.append(offsets.shape[0])
    is_batched = a.dim() == b.dim() == 3
    return is_batched == (offsets is None) and not holds(counts[0] != counts[-1])
