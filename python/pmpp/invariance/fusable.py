"""Means that Inductor may fuse with their neighbours, since they are the same in any order.

A norm layer is then one kernel. Around an opaque reduction it would be three.
"""

import torch

#: The longest row. Terms lose at most 2^-39 of the largest each, so the sum is as good as fp32's.
MOST_TERMS = 1 << 16
_BITS = 39


def mean(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Of fp32 values, with `dim` kept. They are summed as integers, in units set by the largest."""
    highest, lowest = x.amax(dim, keepdim=True), x.amin(dim, keepdim=True)
    largest = torch.maximum(highest.abs(), lowest.abs())
    unit = ((largest.view(torch.int32) >> 23) - _BITS).clamp(1, 253)  # A biased exponent.
    counts = (x * _from_exponent(254 - unit)).long().sum(dim, keepdim=True)
    finite = counts.float() / x.shape[dim] * _from_exponent(unit)
    return finite.where(largest.isfinite(), highest + lowest)


def _from_exponent(biased: torch.Tensor) -> torch.Tensor:
    return (biased << 23).view(torch.float32)


def statistic(kind: str, x: torch.Tensor, dim: int, correction: float) -> torch.Tensor:
    """One of the kinds of `ops.reduce` that average, in fp32."""
    x = x.float()
    if kind == "mean":
        return mean(x, dim)
    if kind == "mean_square":
        return mean(x * x, dim)
    # Near the data, the mean's rounding is small beside their spread, however large they are.
    x = x - x.amax(dim, keepdim=True)
    centred = x - mean(x, dim)
    variance = mean(centred * centred, dim)
    if correction:
        variance = variance * x.shape[dim] / (x.shape[dim] - correction)
    return variance.sqrt() if kind == "std" else variance
