"""Which input pixels and taps an output pixel sums, along each axis, and the kernels' arguments.

A transposed convolution is a plain one for each *phase*, which is an output's index modulo the
stride. Only every `tap_step`th tap reaches the outputs of a phase, so no zero is multiplied.
"""

import math
from dataclasses import dataclass

import triton.language as tl

from pmpp.core.geometry import ceil_div
from pmpp.problems.convolution import Window
from pmpp.triton_ops.matmul.tiles import INTERPRETED, decode, device_function


@dataclass(frozen=True)
class Axis:
    """A `Window`, and how a sum walks over it. It is compiled into a kernel."""

    taps: int
    stride: int
    padding: int
    dilation: int
    #: The terms that an output sums.
    terms: int
    #: From one term to the next, in the filter and in the input.
    tap_step: int
    input_step: int
    phases: int
    #: The inverse of `-input_step` modulo `tap_step`, which finds a phase's first tap.
    inverse: int


def axis_of(window: Window, transposed: bool) -> Axis:
    if not transposed:
        return Axis(*window, window.taps, 1, window.dilation, 1, 0)
    common = math.gcd(window.stride, window.dilation)
    step, back = window.stride // common, window.dilation // common
    terms = ceil_div(window.taps, step)
    return Axis(*window, terms, step, -back, window.stride, pow(back, -1, step))


def constants(axes: tuple[Axis, ...]) -> tuple[object, ...]:
    """The kernel's argument. The compiler needs each member marked, and the interpreter none."""
    return axes if INTERPRETED else tuple(map(tl.constexpr, axes))


@device_function
def first_term(index, phase, AXIS):
    """The input pixel and the tap of the first term of output `index * phases + phase`."""
    if AXIS.input_step > 0:
        return index * AXIS.stride - AXIS.padding, 0
    else:
        COMMON: tl.constexpr = AXIS.stride // AXIS.tap_step
        reach = phase + AXIS.padding
        tap = reach // COMMON * AXIS.inverse % AXIS.tap_step
        pixel = index + (reach - tap * AXIS.dilation) // AXIS.stride
        return pixel, tl.where(reach % COMMON == 0, tap, AXIS.taps)


@device_function
def is_within(index, size):
    """`0 <= index < size`, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if size.dtype == tl.int64 else tl.uint32
    return index.to(UNSIGNED) < size.to(UNSIGNED)


@device_function
def decoded(encoded, INT64: tl.constexpr, UNIT: tl.constexpr = 1):
    """A tuple from `encode`. The compiler learns that each is a multiple of `UNIT`."""
    values = ()
    for i in tl.static_range(len(encoded)):
        values += (decode(encoded[i], INT64) // UNIT * UNIT,)  # type: ignore[assignment]
    return values


@device_function
def along_lanes(starts, places, VECTOR: tl.constexpr):
    """`starts + places`, whose neighbours are mostly adjacent in memory, for neighbouring lanes.

    Triton lays a tile out along the axis with the longest runs. Offsets of unknown alignment are
    never accessed as vectors, so claiming runs of two for them is safe.
    """
    return starts + places if VECTOR > 1 else tl.max_contiguous(starts + places, 2)
