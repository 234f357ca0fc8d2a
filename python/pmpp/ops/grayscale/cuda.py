"""Plans grayscale: the rows kernel where vectors can serve, and the strided kernel elsewhere."""

import math
from collections.abc import Iterator

import torch

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, Axis, ceil_div
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.csrc.variants import VARIANTS
from pmpp.problems.grayscale import GrayscaleProblem, Rows

#: Fragments or pixels in one launch: `Divider` needs every thread's index to stay under 2^31.
LAUNCH_LIMIT = 2**31 - 2**16
#: In narrower rows, most of what a fragment loads lies outside its row.
_MIN_ROW_WIDTH = 16
#: Larger CTAs are fewer to launch, but leave an SM idle for longer between one and the next.
_THREADS = 128
#: `kPixelsPerThread` in the strided kernel.
_PIXELS_PER_THREAD = 4


def plan(problem: GrayscaleProblem, card: Card) -> Plan:
    rows = problem.rows
    if (
        rows is not None
        and rows.width >= _MIN_ROW_WIDTH
        and _kernel("rows", problem.dtype, problem.out_dtype) in VARIANTS
        and problem.luma.precision == torch.float32
        and _fragments_per_row(problem, rows) * rows.total <= LAUNCH_LIMIT
    ):
        return Plan([_rows_step(problem, rows)])
    return Plan(
        [_strided_step(problem, *part) for part in _split_for_32bit_indexing(problem.axes, 0, 0)]
    )


def _kernel(family: str, *dtypes: torch.dtype) -> str:
    return "_".join(["grayscale", family, *(str(d).removeprefix("torch.") for d in dtypes)])


def _pixel_settings(problem: GrayscaleProblem) -> Settings:
    order = (2, 1, 0) if problem.bgr else (0, 1, 2)
    return {
        "colour_offsets": [channel * problem.channel_stride for channel in order],
        "weights": problem.luma.weights,
        "floors": problem.luma.floor_bias is not None,
        "floor_bias": problem.luma.floor_bias or 0.0,
    }


def _fragments_per_row(problem: GrayscaleProblem, rows: Rows) -> int:
    """The most aligned vectors that one row of `out` touches."""
    pixels = VECTOR_BYTES // problem.out_dtype.itemsize
    # Rows start at the first row's place in a vector, plus multiples of this.
    spacing = math.gcd(pixels, rows.lines.strides[0], rows.frames.strides[0])
    first = problem.out_misalignment // problem.out_dtype.itemsize
    return ceil_div(pixels - spacing + first % spacing + rows.width, pixels)


def _rows_step(problem: GrayscaleProblem, rows: Rows) -> Step:
    fragments_per_row = _fragments_per_row(problem, rows)
    fragments = fragments_per_row * rows.total
    fragments_per_thread = 2 if problem.channels == 1 else 1  # As `rows_kernel_for` has it.
    is_whole = fragments * VECTOR_BYTES == problem.pixels * problem.out_dtype.itemsize
    is_rgb = (rows.total, rows.planes, rows.step, problem.span) == (1, 1, 3, 3 * rows.width)
    settings: Settings = {
        **_pixel_settings(problem),
        "is_dense": is_rgb and is_whole and not problem.image_misalignment,
        "planes": rows.planes,
        "step": rows.step,
        "span": problem.span,
        "width": rows.width,
        "lines": rows.lines.size,
        "image_strides": (rows.lines.strides[1], rows.frames.strides[1]),
        "out_strides": (rows.lines.strides[0], rows.frames.strides[0]),
        "fragments_per_row": fragments_per_row,
        "num_fragments": fragments,
        "threads": _THREADS,
        "blocks": ceil_div(fragments, _THREADS * fragments_per_thread),
    }
    kernel = _kernel("rows", problem.dtype, problem.out_dtype)
    return Step(kernel, (Buffer("image"), Buffer("out")), settings)


def _split_for_32bit_indexing(
    axes: tuple[Axis, ...], out_offset: int, image_offset: int
) -> Iterator[tuple[tuple[Axis, ...], int, int]]:
    """Halves the slowest axis until each part fits one launch. Offsets are in elements."""
    if math.prod(axis.size for axis in axes) <= LAUNCH_LIMIT:
        yield axes, out_offset, image_offset
        return
    size, strides = axes[-1]
    for start, count in (0, size // 2), (size // 2, size - size // 2):
        part = (*axes[:-1], Axis(count, strides)) if count > 1 else axes[:-1]
        yield from _split_for_32bit_indexing(
            part, out_offset + start * strides[0], image_offset + start * strides[1]
        )


def _strided_step(
    problem: GrayscaleProblem, axes: tuple[Axis, ...], out_offset: int, image_offset: int
) -> Step:
    sizes = [axis.size for axis in axes]
    settings: Settings = {
        **_pixel_settings(problem),
        "copies": problem.channels == 1,
        "out_dtype": problem.out_dtype,
        "sizes": sizes,
        "image_strides": [axis.strides[1] for axis in axes],
        "out_strides": [axis.strides[0] for axis in axes],
        "threads": _THREADS,
        "blocks": ceil_div(math.prod(sizes), _THREADS * _PIXELS_PER_THREAD),
    }
    buffers = (
        Buffer("image", image_offset * problem.dtype.itemsize),
        Buffer("out", out_offset * problem.out_dtype.itemsize),
    )
    return Step(_kernel("strided", problem.dtype, problem.luma.precision), buffers, settings)
