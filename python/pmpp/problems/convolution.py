"""A convolution, reduced to the numbers that its kernels read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pmpp.core.geometry import misalignment


class Window(NamedTuple):
    """The filter's geometry along one axis of the image. A *tap* is one place in the filter."""

    taps: int
    stride: int
    padding: int
    dilation: int


class Images(NamedTuple):
    """A stack of images whose channels come in groups: the input, or the filters."""

    images: int
    sizes: tuple[int, ...]
    #: Of the images, the groups and a group's channels, and then of each axis. 0 for a size of 1.
    strides: tuple[int, ...]
    misalignment: int

    @property
    def pixels(self) -> int:
        return self.images * math.prod(self.sizes)


class ConvolutionProblem(NamedTuple):
    dtype: torch.dtype
    groups: int
    #: The channels that each group reads.
    inputs: int
    x: Images
    #: One image for each channel that a group writes.
    weight: Images
    bias_stride: int
    windows: tuple[Window, ...]
    transposed: bool
    out_sizes: tuple[int, ...]
    #: Whether a pixel's channels are adjacent in the result.
    channels_last: bool
    uses_tf32: bool


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """As in torch, a single value stands for all axes."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def windows_of(weight: torch.Tensor, *options: Sequence[int]) -> tuple[Window, ...]:
    """`options` are the stride, the padding and the dilation."""
    expanded = (per_axis(each, weight.dim() - 2) for each in options)
    return tuple(map(Window, weight.shape[2:], *expanded))


def describe(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    windows: tuple[Window, ...],
    transposed: bool,
    groups: int,
    uses_tf32: bool,
) -> ConvolutionProblem:
    inputs = x.shape[1] // groups

    def images(tensor: torch.Tensor, count: int, *outer: int) -> Images:
        sizes, strides = tuple(tensor.shape[2:]), (*outer, *tensor.stride()[2:])
        pairs = zip((count, groups, inputs, *sizes), strides, strict=True)
        return Images(count, sizes, tuple(s * (n > 1) for n, s in pairs), misalignment(tensor))

    first, second = weight.stride()[:2]
    between_groups = weight.shape[0] // groups * first
    outer = (second, between_groups, first) if transposed else (first, between_groups, second)
    return ConvolutionProblem(
        x.dtype,
        groups,
        inputs,
        images(x, x.shape[0], x.stride(0), inputs * x.stride(1), x.stride(1)),
        images(weight, out.shape[1] // groups, *outer),
        0 if bias is None else bias.stride(0),
        windows,
        transposed,
        tuple(out.shape[2:]),
        out.stride(1) == 1,
        uses_tf32 and x.dtype == torch.float32,
    )
