"""The reductions in torch's elementwise ops, summed in the order of the kernels."""

from collections.abc import Callable

import torch

from pmpp.problems.reduce import (
    ELEMENTWISE,
    FIXED_POINT_BITS,
    MAX_FIXED_POINT_MEAN,
    MAX_FIXED_POINT_SOFTMAX,
)


def tree_sum(terms: torch.Tensor) -> torch.Tensor:
    """Sums the last axis by adding its upper half to its lower half until one column is left.

    Zeros on either side of a row only swap the operands of some additions, and so change no bit.
    """
    length = int(terms.shape[-1])
    size = 1 << (length - 1).bit_length()
    terms = torch.nn.functional.pad(terms, (0, size - length))
    while size > 1:
        size //= 2
        terms = terms[..., :size] + terms[..., size:]
    return terms + 0.0  # A sum of negative zeros is positive, with or without padding.


def fixed_point_mean(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Of fp32 values, with `dim` kept. They are summed as integers, in units set by the largest.

    The order of that sum does not matter, so `compiler/means.py` can fuse it with its neighbours.
    """
    highest, lowest = x.amax(dim, keepdim=True), x.amin(dim, keepdim=True)
    largest = torch.maximum(highest.abs(), lowest.abs())
    unit = ((largest.view(torch.int32) >> 23) - FIXED_POINT_BITS).clamp(1, 253)  # Biased.
    total = (x * _from_exponent(254 - unit)).long().sum(dim, keepdim=True).float()
    # Divided by a number, it would be multiplied by that number's rounded reciprocal.
    finite = total / torch.full_like(total, x.shape[dim]) * _from_exponent(unit)
    return finite.where(largest.isfinite(), highest + lowest)


def _from_exponent(biased: torch.Tensor) -> torch.Tensor:
    return (biased << 23).view(torch.float32)


def formula(
    x: torch.Tensor, *, kind: str, dim: int, keepdim: bool, widen: bool, parameter: float, axes: int
) -> torch.Tensor:
    shape = x.shape[dim : dim + axes]

    def row_sum(terms: torch.Tensor) -> torch.Tensor:
        terms = terms.unflatten(-1, shape)
        for _ in shape:  # The first axis is summed first, and what is left of it goes last.
            terms = tree_sum(terms.movedim(-axes, -1))
        return terms.flatten(-axes)

    rows = x.flatten(dim, dim + axes - 1).movedim(dim, -1).float()
    result = _along_last(rows, kind, parameter, row_sum).movedim(-1, dim)
    if kind not in ELEMENTWISE:
        result = result.unflatten(dim, (1,) * axes) if keepdim else result.squeeze(dim)
    return result if widen else result.to(x.dtype)


def _along_last(
    x: torch.Tensor, kind: str, parameter: float, row_sum: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    length = x.shape[-1]
    if x.numel() == 0:
        return x if kind in ELEMENTWISE else x.sum(-1, keepdim=True)
    if kind == "cumsum":  # The one kind whose order is not the kernel's.
        return x.double().cumsum(-1).float()
    if kind == "sum":
        return row_sum(x)
    if kind == "nansum":
        return row_sum(x.masked_fill(x.isnan(), 0))
    if kind == "mean":
        return fixed_point_mean(x, -1) if length <= MAX_FIXED_POINT_MEAN else row_sum(x) / length
    if kind == "mean_square":
        return row_sum(x.square()) / length
    if kind in ("var", "std"):
        x = x - x[..., :1]  # This keeps the rounding error of a large mean out of the result.
        variance = row_sum((x - row_sum(x) / length).square()) / max(length - parameter, 0)
        return variance.sqrt() if kind == "std" else variance
    if kind == "norm0":
        return row_sum((x != 0).float())
    if kind == "norm1":
        return row_sum(x.abs())
    if kind == "norm2":
        return row_sum(x.square()).sqrt()
    if kind == "norm":
        return row_sum(x.abs() ** parameter) ** (1 / parameter)
    centre = x.amax(-1, keepdim=True)
    if kind == "logsumexp":
        centre = centre.masked_fill(centre.isinf(), 0)
        return row_sum((x - centre).exp()).log() + centre
    exps = (x - centre).exp()
    if length <= MAX_FIXED_POINT_SOFTMAX:  # The largest exponential is one, or NaN.
        fixed = (exps * 2.0**FIXED_POINT_BITS).round().long().sum(-1, keepdim=True)
        total = fixed.float() / 2.0**FIXED_POINT_BITS * exps.amax(-1, keepdim=True)
    else:
        total = row_sum(exps)
    return exps * total.reciprocal() if kind == "softmax" else x - centre - total.log()
