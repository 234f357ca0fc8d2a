"""A grayscale call as sizes and strides, and the arithmetic on each pixel."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.geometry import Axis, collapse, misalignment

DEFAULT_WEIGHTS = (0.2989, 0.5870, 0.1140)

#: Each library's weights for float images, then for integer ones.
_STANDARD_WEIGHTS = {
    "pillow": ((0.299, 0.587, 0.114), (19595 / 2**16, 38470 / 2**16, 7471 / 2**16)),
    "opencv": ((0.299, 0.587, 0.114), (9798 / 2**15, 19235 / 2**15, 3735 / 2**15)),
    "torchvision": (DEFAULT_WEIGHTS, DEFAULT_WEIGHTS),
}


class Luma(NamedTuple):
    """`grey = fma(B, blue, fma(G, green, R * red))`, in `precision`."""

    #: Red, green and blue, already rounded to `precision`.
    weights: tuple[float, ...]
    precision: torch.dtype
    #: If not None, `grey` then becomes `floor(grey + floor_bias)`: a library's integer level.
    floor_bias: float | None


def luma_for(dtype: torch.dtype, standard: str | None, weights: Sequence[float] | None) -> Luma:
    """The arithmetic for an image of `dtype`.

    Pillow's and OpenCV's fixed-point sums are exact in floating point: those of 8-bit channels
    need 24 bits, and those of 16-bit channels 31.
    """
    precision = torch.float64 if dtype == torch.float64 else torch.float32
    floor_bias = None
    if standard is None:
        weights = DEFAULT_WEIGHTS if weights is None else weights
    elif dtype.is_floating_point:
        weights = _STANDARD_WEIGHTS[standard][0]
    else:
        weights = _STANDARD_WEIGHTS[standard][1]
        floor_bias = 0.0 if standard == "torchvision" else 0.5
        if standard == "opencv" and dtype == torch.uint16:
            precision = torch.float64
    if precision == torch.float32:
        weights = struct.unpack("3f", struct.pack("3f", *weights))
    return Luma(tuple(map(float, weights)), precision, floor_bias)


@dataclass(frozen=True)
class GrayscaleProblem:
    """Pixels to convert. Strides are in elements."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    #: At least one, `out`'s fastest first. Each has the strides of `out`, then of the image.
    axes: tuple[Axis, ...]
    channels: int
    channel_stride: int
    bgr: bool
    luma: Luma
    #: Bytes from the last 16-byte boundary to the first element.
    image_misalignment: int
    out_misalignment: int

    @property
    def pixels(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def span(self) -> int:
        """Elements from the image's first to just past its last."""
        last_pixel = sum((axis.size - 1) * axis.strides[1] for axis in self.axes)
        return last_pixel + (self.channels - 1) * self.channel_stride + 1

    @property
    def rows(self) -> "Rows | None":
        """The image as rows that vectors can read and write, if it has such rows."""
        (width, (out_step, step)), *outer = self.axes
        if out_step != 1 or len(outer) > 2:
            return None
        if step == 1:
            planes = min(self.channels, 3)
        elif step in (3, 4) and self.channels > 1 and self.channel_stride == 1:
            planes = 1
        else:
            return None
        lines, frames, *_ = *outer, Axis(1, (0, 0)), Axis(1, (0, 0))
        return Rows(width, planes, step, lines, frames)


class Rows(NamedTuple):
    """Runs of `width` pixels that are dense in `out`, and in each plane of the image."""

    width: int
    #: 3 if each colour has a run of its own, else 1.
    planes: int
    #: Elements from one pixel to the next: 3 or 4 if colours are interleaved, else 1.
    step: int
    #: The axes that lead from row to row, the faster first.
    lines: Axis
    frames: Axis

    @property
    def total(self) -> int:
        return self.lines.size * self.frames.size


def describe(
    out: torch.Tensor,
    image: torch.Tensor,
    *,
    channel_dim: int,
    keepdim: bool,
    bgr: bool,
    standard: str | None,
    weights: Sequence[float] | None,
    out_dtype: torch.dtype | None,
) -> GrayscaleProblem:
    """The problem for a checked call."""
    shape, strides, out_strides = list(image.shape), list(image.stride()), list(out.stride())
    channels, channel_stride = shape.pop(channel_dim), strides.pop(channel_dim)
    if keepdim:
        del out_strides[channel_dim]
    return GrayscaleProblem(
        dtype=image.dtype,
        out_dtype=out.dtype,
        axes=collapse(shape, out_strides, strides) or (Axis(1, (0, 0)),),
        channels=channels,
        channel_stride=channel_stride if channels > 1 else 0,
        bgr=bgr and channels > 1,
        luma=luma_for(image.dtype, standard, weights),
        image_misalignment=misalignment(image),
        out_misalignment=misalignment(out),
    )
