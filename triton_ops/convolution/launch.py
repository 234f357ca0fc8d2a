"""Chooses a convolution's kernel, its tile, and which operands are first packed."""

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
from pmpp.problems.convolution import ConvolutionProblem, Images, Window
from pmpp.triton_ops.convolution.configs import Config, choose
from pmpp.triton_ops.convolution.depthwise import depthwise_kernel
from pmpp.triton_ops.convolution.gemm import implicit_gemm_kernel
from pmpp.triton_ops.convolution.pack import pack_images_kernel
from pmpp.triton_ops.convolution.taps import axis_of, constants
from pmpp.triton_ops.matmul.operands import INT32_LIMIT
from pmpp.triton_ops.matmul.tiles import INTERPRETED, encode

#: The shortest load that Triton can pipeline.
_LEAST_BYTES = 4
#: From this many filters on, tensor cores beat FMAs even on a single channel.
_MANY_FILTERS = 16
#: The elements that a program packs, if it loads them one by one.
_PACK_ELEMENTS = 1024
#: The most channels and rows that a thread of the depthwise kernel computes.
_MOST_CHANNELS, _MOST_ROWS = 4, 8


class Operand(NamedTuple):
    """Images as a kernel reads them, and the function that gives them from an argument."""

    layout: Images
    get: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor


def prepare(
    problem: ConvolutionProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    if problem.inputs == 1 and problem.weight.images < _MANY_FILTERS:
        x, weight, launch = _depthwise(problem, card)
    else:
        x, weight, launch = _gemm(problem, card, config)
    return lambda out, a, b, bias, **_: launch(out, x.get(a), weight.get(b), bias)


def _gemm(
    problem: ConvolutionProblem, card: Card, config: Config | None
) -> tuple[Operand, Operand, Callable[..., None]]:
    itemsize, inputs, outputs = problem.dtype.itemsize, problem.inputs, problem.weight.images
    widest = VECTOR_BYTES // itemsize
    vector = min(max(next_power_of_2(inputs), _LEAST_BYTES // itemsize), widest)
    pitch = round_up(inputs, vector)

    def operand(images: Images, is_flat: bool = True) -> Operand:
        image, group, channel, *axes = images.strides
        is_ready = channel == 1 and inputs == pitch and is_flat and not problem.uses_tf32
        if is_ready and _run(problem, images, image, group, *axes) >= vector:
            return Operand(images)
        return _packed(problem, card, images, pitch, vector, problem.uses_tf32)

    is_pointwise = set(problem.windows) == {Window(1, 1, 0, 1)} and not problem.uses_tf32
    run = _pixel_run(problem, _flattened(problem.x)) if is_pointwise else 1
    run = run if run * itemsize >= _LEAST_BYTES and len(_flattened(problem.x).sizes) == 1 else 1
    x = Operand(problem.x) if run > 1 else operand(problem.x)
    weight = operand(problem.weight, len(_flattened(problem.weight).sizes) == 1)

    axes = tuple(axis_of(window, problem.transposed) for window in problem.windows)
    phases, terms = (
        math.prod(each) for each in zip(*((a.phases, a.terms) for a in axes), strict=True)
    )
    counts = (ceil_div(size, a.phases) for size, a in zip(problem.out_sizes, axes, strict=True))
    rows, plane = problem.x.images * math.prod(counts), math.prod(problem.out_sizes)
    repeats = problem.groups * phases
    config = config or choose(problem, card, rows, terms * pitch, repeats)
    out_vector = math.gcd(widest, outputs if problem.channels_last else plane if phases == 1 else 1)
    x_strides, weight_strides = x.layout.strides, _flattened(weight.layout).strides
    launch = _launcher(
        implicit_gemm_kernel,
        ceil_div(rows, config.block_m) * ceil_div(outputs, config.block_n) * repeats,
        problem,
        card,
        counts=(rows, plane, problem.groups, inputs, pitch, outputs, problem.bias_stride),
        sizes=problem.x.sizes,
        out_sizes=problem.out_sizes,
        x_strides=x_strides[:3] if run > 1 else x_strides[:2] + x_strides[3:],
        weight_strides=weight_strides[:2] + weight_strides[3:],
        AXES=constants(axes),
        TERMS=terms,
        PHASES=phases,
        VECTOR=vector,
        RUN=run,
        OUT_VECTOR=out_vector,
        CHANNELS_LAST=problem.channels_last,
        PRECISION="tf32" if problem.uses_tf32 or itemsize == 2 else "ieee",
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        SWAP=config.swap,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return x, weight, launch


def _depthwise(
    problem: ConvolutionProblem, card: Card
) -> tuple[Operand, Operand, Callable[..., None]]:
    x, weight, outputs = Operand(problem.x), Operand(problem.weight), problem.weight.images
    image, group, _, *x_axes = problem.x.strides
    vector = 1
    if problem.channels_last and problem.groups > 1:
        weight = _packed(problem, card, problem.weight, 1, 1, False)
        if group == 1 == outputs:
            vector = min(_run(problem, problem.x, problem.groups, image, *x_axes), _MOST_CHANNELS)

    # A single axis may be long, and adjacent in memory. It is then neither unrolled nor shared.
    lead = len(problem.windows) == 1
    windows = (Window(1, 1, 0, 1),) * lead + problem.windows
    axes = tuple(axis_of(window, problem.transposed) for window in windows)
    out_sizes, channels = (1,) * lead + problem.out_sizes, problem.groups * outputs
    shares_loads = axes[0].input_step == 1 and axes[0].stride < axes[0].taps
    rows = ceil_div(out_sizes[0], ceil_div(out_sizes[0], _MOST_ROWS)) if shares_loads else 1
    lanes = problem.x.images * channels * ceil_div(out_sizes[0], rows) * math.prod(out_sizes[1:])

    def strides(operand: Operand) -> tuple[int, ...]:
        return operand.layout.strides[:2] + (0,) * lead + operand.layout.strides[3:]

    launch = _launcher(
        depthwise_kernel,
        ceil_div(lanes, 128 * vector),
        problem,
        card,
        counts=(lanes, channels, problem.bias_stride),
        sizes=(1,) * lead + problem.x.sizes,
        out_sizes=out_sizes,
        x_strides=strides(x),
        weight_strides=strides(weight),
        AXES=constants(axes),
        TERMS=math.prod(axis.terms for axis in axes),
        OUTPUTS=outputs,
        VECTOR=vector,
        CHANNELS_LAST=problem.channels_last,
        ROWS=rows,
        BLOCK=128 * vector,
        num_stages=1,
    )
    return x, weight, launch


def _packed(
    problem: ConvolutionProblem, card: Card, images: Images, pitch: int, vector: int, tf32: bool
) -> Operand:
    """A copy with `pitch` adjacent channels for each pixel and group."""
    flat, width = _flattened(images), problem.groups * pitch
    block_channels = min(next_power_of_2(width), 64)
    run = _pixel_run(problem, flat)
    block_pixels = _PACK_ELEMENTS * min(run, 4) // block_channels
    launch = _launcher(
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


def _flattened(images: Images) -> Images:
    """The same images with a single axis, if their pixels are evenly spaced."""
    axes = [each for each in zip(images.sizes, images.strides[3:], strict=True) if each[0] > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return images
    strides = (*images.strides[:3], axes[-1][1] if axes else 0)
    return images._replace(sizes=(math.prod(images.sizes),), strides=strides)


def _run(problem: ConvolutionProblem, images: Images, *steps: int) -> int:
    """The elements in the widest load that stays aligned after any of `steps`."""
    itemsize = problem.dtype.itemsize
    return math.gcd(VECTOR_BYTES // itemsize, images.misalignment // itemsize, *steps)


def _pixel_run(problem: ConvolutionProblem, images: Images) -> int:
    """The pixels of a channel that one aligned load can take."""
    *outer, last = images.strides
    is_aligned = last == 1 and not images.misalignment
    return _run(problem, images, images.sizes[-1], *outer) if is_aligned else 1


def _launcher(
    kernel: Any, programs: int, problem: ConvolutionProblem, card: Card, **arguments: Any
) -> Callable[..., None]:
    """Binds all but the tensors. Tuples in lower case are encoded, to spare compilations."""
    x, weight, groups = problem.x, problem.weight, problem.groups
    extents = [x.images * groups * weight.images * math.prod(problem.out_sizes)]
    for each in x, weight:
        counts = each.images, groups, problem.inputs, *each.sizes
        extents.append(sum(n * step for n, step in zip(counts, each.strides, strict=True)))
        extents.append(each.pixels * groups * round_up(problem.inputs, VECTOR_BYTES))
    for name, value in arguments.items():
        arguments[name] = encode(*value) if name.islower() and type(value) is tuple else value
    pdl = card.arch >= 90 and not INTERPRETED.value
    options = {"INT64": max(extents) >= INT32_LIMIT, "PDL": pdl, "launch_pdl": pdl}
    return functools.partial(kernel[(programs,)], **arguments, **options, enable_fp_fusion=False)
