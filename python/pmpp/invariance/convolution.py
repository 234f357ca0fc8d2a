"""The route for a convolution whose windows tile its input: a patch embedding is a product."""

from collections.abc import Sequence
from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.routes import Uncovered, is_exact, require_alike, route
from pmpp.torch_private.overrides import memory_format_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@route(torch.ops.aten.convolution.default)
def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    if is_exact(x.dtype) or holds(x.numel() == 0):
        return NotImplemented
    require_alike(x, weight, bias)
    patch = tuple(weight.shape[2:])
    steps = tuple(stride) * len(patch) if len(stride) == 1 else tuple(stride)
    if transposed or groups != 1 or any(padding) or set(dilation) != {1} or steps != patch:
        raise Uncovered("it is no patch embedding")
    if (
        x.dim() != weight.dim()
        or holds(weight.numel() == 0)
        or x.shape[1] != weight.shape[1]
        or any(size < side for size, side in zip(x.shape[2:], patch, strict=True))
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise Uncovered("of its shapes")

    layout = torch.contiguous_format
    if any(memory_format_of(each) != torch.contiguous_format for each in (x, weight)):
        layout = _CHANNELS_LAST[x.dim()]
    rank = len(patch)
    for axis in range(rank + 1, 1, -1):  # Each axis becomes a patch's place, and a place within it.
        count, side = x.shape[axis] // patch[axis - 2], patch[axis - 2]
        x = x.narrow(axis, 0, count * side).unflatten(axis, (count, side))
    rows = x.permute(0, *range(2, x.dim(), 2), *range(1, x.dim(), 2)).flatten(rank + 1)
    result = torch.ops.pmpp.matmul.default(rows, weight.flatten(1).t(), bias)
    return result.movedim(-1, 1).clone(memory_format=layout)
