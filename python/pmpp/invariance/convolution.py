"""The route for convolutions."""

from collections.abc import Sequence
from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance.routes import Uncovered, is_exact, require_dtype, route

aten = torch.ops.aten


@route(aten.convolution.default, aten._convolution.default)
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
    *cudnn_flags: bool,
) -> Any:
    if is_exact(x.dtype) or holds(x.numel() == 0):
        return NotImplemented
    require_dtype(x.dtype)
    try:
        return torch.ops.pmpp._convolution.default(
            x,
            weight,
            bias,
            stride=stride,
            padding=padding,
            dilation=dilation,
            transposed=transposed,
            output_padding=output_padding,
            groups=groups,
        )
    except (TypeError, ValueError) as refusal:
        raise Uncovered(str(refusal)) from None
