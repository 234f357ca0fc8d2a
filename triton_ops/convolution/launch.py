"""Chooses a convolution's kernel, and which of its operands are first packed."""

import math
from collections.abc import Callable

from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.problems.convolution import ConvolutionProblem, Images, Window
from pmpp.triton_ops.convolution import configs
from pmpp.triton_ops.convolution.configs import Config
from pmpp.triton_ops.convolution.depthwise import depthwise_kernel
from pmpp.triton_ops.convolution.gemm import implicit_gemm_kernel
from pmpp.triton_ops.convolution.operands import (
    Operand,
    flattened,
    launcher,
    needs_int64,
    packed,
    pixel_run,
    vector_of,
)
from pmpp.triton_ops.convolution.taps import axis_of, constants
from pmpp.triton_ops.convolution.tma_gemm import tma_gemm_kernel

#: The shortest load that Triton can pipeline.
_LEAST_BYTES = 4
#: From this many filters on, tensor cores beat FMAs even on a single channel.
_MANY_FILTERS = 16
#: The most channels and rows that a thread of the depthwise kernel computes.
_MOST_CHANNELS, _MOST_ROWS = 4, 8
#: The bytes of K that one instruction of the tensor cores sums.
_MMA_BYTES = 32
#: A box's rows are at least this long where they are adjacent in the result, to fill sectors.
_LEAST_WIDTH = 16

#: The input, the weight, and `launch(out, x, weight, bias)`.
_Launch = tuple[Operand, Operand, Callable[..., None]]


def prepare(
    problem: ConvolutionProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    if problem.inputs == 1 and problem.weight.images < _MANY_FILTERS:
        x, weight, launch = _depthwise(problem, card)
    else:
        x, weight, launch = _gemm(problem, card, config)
    return lambda out, a, b, bias, **_: launch(out, x.get(a), weight.get(b), bias)


def _gemm(problem: ConvolutionProblem, card: Card, config: Config | None) -> _Launch:
    itemsize, inputs = problem.dtype.itemsize, problem.inputs
    vector = min(max(next_power_of_2(inputs), _LEAST_BYTES // itemsize), VECTOR_BYTES // itemsize)
    pitch = round_up(inputs, vector)

    def operand(images: Images, is_flat: bool = True) -> Operand:
        image, group, channel, *axes = images.strides
        is_ready = channel == 1 and inputs == pitch and is_flat and not problem.uses_tf32
        if is_ready and vector_of(problem, images, image, group, *axes) >= vector:
            return Operand(images)
        return packed(problem, card, images, pitch, vector, problem.uses_tf32)

    weight = operand(problem.weight, len(flattened(problem.weight).sizes) == 1)
    if itemsize == 4 and not problem.uses_tf32:
        config = configs.FMA_CONFIG
    if set(problem.windows) == {Window(1, 1, 0, 1)} and not problem.uses_tf32:
        flat = flattened(problem.x)
        run = pixel_run(problem, flat) if len(flat.sizes) == 1 else 1
        if run > 1 and run * itemsize >= _LEAST_BYTES:
            return _pointer_gemm(problem, card, config, Operand(problem.x), weight, vector, run)
    x = operand(problem.x)
    if _suits_tma(problem, card, pitch, x.layout, weight.layout):
        return _tma_gemm(problem, card, config, x, weight, pitch)
    return _pointer_gemm(problem, card, config, x, weight, vector, 1)


def _pointer_gemm(
    problem: ConvolutionProblem,
    card: Card,
    config: Config | None,
    x: Operand,
    weight: Operand,
    vector: int,
    run: int,
) -> _Launch:
    itemsize, outputs = problem.dtype.itemsize, problem.weight.images
    axes = tuple(axis_of(window, problem.transposed) for window in problem.windows)
    phases, terms = math.prod(a.phases for a in axes), math.prod(a.terms for a in axes)
    counts = (ceil_div(size, a.phases) for size, a in zip(problem.out_sizes, axes, strict=True))
    rows, plane = problem.x.images * math.prod(counts), math.prod(problem.out_sizes)
    pitch = round_up(problem.inputs, vector)

    def work(config: Config) -> tuple[int, int]:
        tiles = ceil_div(rows, config.block_m) * ceil_div(outputs, config.block_n)
        steps = ceil_div(terms * pitch * itemsize, 2 * config.block_k)
        return tiles * problem.groups * phases, steps

    config = config or configs.choose(configs.POINTER_CONFIGS, card, work)
    adjacent = outputs if problem.channels_last else plane if phases == 1 else 1
    x_strides, weight_strides = x.layout.strides, flattened(weight.layout).strides
    launch = launcher(
        implicit_gemm_kernel,
        work(config)[0],
        problem,
        card,
        counts=(rows, plane, problem.groups, problem.inputs, pitch, outputs, problem.bias_stride),
        sizes=problem.x.sizes,
        out_sizes=problem.out_sizes,
        x_strides=x_strides[:3] if run > 1 else x_strides[:2] + x_strides[3:],
        weight_strides=weight_strides[:2] + weight_strides[3:],
        AXES=constants(axes),
        TERMS=terms,
        PHASES=phases,
        VECTOR=vector,
        RUN=run,
        OUT_VECTOR=math.gcd(VECTOR_BYTES // itemsize, adjacent),
        CHANNELS_LAST=problem.channels_last,
        PRECISION="tf32" if problem.uses_tf32 or itemsize == 2 else "ieee",
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k * 2 // itemsize,
        SWAP=config.swap,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return x, weight, launch


def _suits_tma(problem: ConvolutionProblem, card: Card, pitch: int, *operands: Images) -> bool:
    """TMA pads each tap to a block of K, which must regroup no sum and waste little."""
    itemsize = problem.dtype.itemsize
    is_plain = problem.groups == 1 and not problem.transposed and not needs_int64(problem)
    is_whole = pitch * itemsize % _MMA_BYTES == 0 and pitch * itemsize > 2 * _MMA_BYTES
    is_expanded = any(
        size > 1 and not step
        for each in operands
        for size, step in zip((each.images, 1, 1, *each.sizes), each.strides, strict=True)
    )
    has_kernel = card.arch == 90 and (itemsize == 2 or problem.uses_tf32)
    is_dense = all(window.stride == 1 for window in problem.windows)
    return has_kernel and is_plain and is_whole and is_dense and not is_expanded


def _tma_gemm(
    problem: ConvolutionProblem,
    card: Card,
    config: Config | None,
    x: Operand,
    weight: Operand,
    pitch: int,
) -> _Launch:
    itemsize, outputs = problem.dtype.itemsize, problem.weight.images
    extent, terms = (problem.x.images, *problem.out_sizes), math.prod(problem.weight.sizes)
    least = 1 if problem.channels_last else min(next_power_of_2(extent[-1]), _LEAST_WIDTH)

    def work(config: Config) -> tuple[int, int]:
        tiles = configs.box_of(extent, config.block_m, least)[0] * ceil_div(outputs, config.block_n)
        return tiles, terms * ceil_div(pitch * itemsize, 2 * config.block_k)

    config = config or configs.choose(configs.TMA_CONFIGS, card, work)
    tiles, box = work(config)[0], configs.box_of(extent, config.block_m, least)[1]
    # A persistent CTA needs shared memory for its stores too, of which fp32 would take too much.
    is_persistent, widest = config.persistent and itemsize == 2, VECTOR_BYTES // itemsize
    adjacent = (outputs,) if problem.channels_last else (extent[-1], box[-1])
    launch = launcher(
        tma_gemm_kernel,
        min(tiles, card.num_sms) if is_persistent else tiles,
        problem,
        card,
        counts=(tiles, pitch, outputs, problem.bias_stride),
        extent=extent,
        AXES=constants(tuple(axis_of(window, False) for window in problem.windows)),
        TERMS=terms,
        OUT_VECTOR=math.gcd(widest, *adjacent),
        CHANNELS_LAST=problem.channels_last,
        BLOCK_M=config.block_m,
        PERSISTENT=is_persistent,
        num_warps=config.warps,
        num_stages=config.stages,
    )

    def described(operand: Operand, *axes: tuple[int, ...]) -> Operand:
        """`axes` are the shape, the strides and the box, all without the channels."""
        shape, steps = [*axes[0], pitch], [*(step or widest for step in axes[1]), 1]
        block = [*axes[2], config.block_k * 2 // itemsize]
        return operand._replace(get=lambda t: TensorDescriptor(operand.get(t), shape, steps, block))

    image, _, _, *x_axes = x.layout.strides
    each_filter, _, _, each_tap = flattened(weight.layout).strides
    return (
        described(x, (extent[0], *problem.x.sizes), (image, *x_axes), box),
        described(weight, (terms, outputs), (each_tap, each_filter), (1, config.block_n)),
        launch,
    )


def _depthwise(problem: ConvolutionProblem, card: Card) -> _Launch:
    x, weight, outputs = Operand(problem.x), Operand(problem.weight), problem.weight.images
    image, group, _, *x_axes = problem.x.strides
    vector = 1
    if problem.channels_last and problem.groups > 1:
        weight = packed(problem, card, problem.weight, 1, 1, False)
        if group == 1 == outputs:
            vector = min(
                vector_of(problem, problem.x, problem.groups, image, *x_axes), _MOST_CHANNELS
            )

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

    launch = launcher(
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
