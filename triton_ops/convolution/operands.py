"""How a convolution's kernels reach their operands: in place, or through a packed copy."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.core.sizes import contiguous_strides
from pmpp.problems.convolution import ConvolutionProblem, Images
from pmpp.triton_ops.convolution.pack import pack_images_kernel
from pmpp.triton_ops.matmul.operands import INT32_LIMIT
from pmpp.triton_ops.matmul.tiles import INTERPRETED, encode

#: The elements that a program packs, if it loads them one by one.
_PACK_ELEMENTS = 1024


class Operand(NamedTuple):
    """Images as a kernel reads them, and the function that gives them from an argument."""

    layout: Images
    get: Callable[[torch.Tensor], Any] = lambda tensor: tensor


def packed(
    problem: ConvolutionProblem, card: Card, images: Images, pitch: int, vector: int, tf32: bool
) -> Operand:
    """A copy with `pitch` adjacent channels for each pixel and group."""
    flat, width = flattened(images), problem.groups * pitch
    block_channels = min(next_power_of_2(width), 64)
    run = pixel_run(problem, flat)
    block_pixels = _PACK_ELEMENTS * min(run, 4) // block_channels
    launch = launcher(
        pack_images_kernel,
        ceil_div(images.pixels, block_pixels) * ceil_div(width, block_channels),
        problem,
        card,
        counts=(images.pixels, problem.groups, problem.inputs, pitch),
        sizes=flat.sizes,
        strides=flat.strides,
        TF32=tf32,
        RUN=run,
        VECTOR=vector,
        BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels,
    )

    def get(source: torch.Tensor) -> torch.Tensor:
        target = source.new_empty(images.pixels * width)
        launch(target, source)
        return target

    image, *axes, _ = contiguous_strides((images.images, *images.sizes, width))
    return Operand(Images(images.images, images.sizes, (image, pitch, 1, *axes), 0), get)


def flattened(images: Images) -> Images:
    """The same images with a single axis, if their pixels are evenly spaced."""
    axes = [each for each in zip(images.sizes, images.strides[3:], strict=True) if each[0] > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return images
    strides = (*images.strides[:3], axes[-1][1] if axes else 0)
    return images._replace(sizes=(math.prod(images.sizes),), strides=strides)


def vector_of(problem: ConvolutionProblem, images: Images, *steps: int) -> int:
    """The elements in the widest load that stays aligned after any of `steps`."""
    itemsize = problem.dtype.itemsize
    return math.gcd(VECTOR_BYTES // itemsize, images.misalignment // itemsize, *steps)


def pixel_run(problem: ConvolutionProblem, images: Images) -> int:
    """The pixels of a channel that one aligned load can take."""
    *outer, last = images.strides
    is_aligned = last == 1 and not images.misalignment
    return vector_of(problem, images, images.sizes[-1], *outer) if is_aligned else 1


def needs_int64(problem: ConvolutionProblem) -> bool:
    x, weight, groups = problem.x, problem.weight, problem.groups
    extents = [x.images * groups * weight.images * math.prod(problem.out_sizes)]
    for each in x, weight:
        counts = each.images, groups, problem.inputs, *each.sizes
        extents.append(sum(n * step for n, step in zip(counts, each.strides, strict=True)))
        extents.append(each.pixels * groups * round_up(problem.inputs, VECTOR_BYTES))
    return max(extents) >= INT32_LIMIT


def launcher(
    kernel: Any, programs: int, problem: ConvolutionProblem, card: Card, **arguments: Any
) -> Callable[..., None]:
    """Binds all but the tensors. Tuples in lower case are encoded, to spare compilations."""
    for name, value in arguments.items():
        arguments[name] = encode(*value) if name.islower() and type(value) is tuple else value
    pdl = card.arch >= 90 and not INTERPRETED.value
    options = {"INT64": needs_int64(problem), "PDL": pdl, "launch_pdl": pdl}
    return functools.partial(kernel[(programs,)], **arguments, **options, enable_fp_fusion=False)
