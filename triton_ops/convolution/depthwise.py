"""The kernel for groups that read one channel each. An output is one chain of fp32 FMAs."""

import triton
import triton.language as tl

from pmpp.triton_ops.convolution.taps import decoded, first_term, is_within
from pmpp.triton_ops.matmul.tiles import pdl_wait, to_fp32


@triton.jit
def depthwise_kernel(
    out, x, weight, bias, counts, sizes, out_sizes, x_strides, weight_strides,
    AXES: tl.constexpr, TERMS: tl.constexpr, OUTPUTS: tl.constexpr, VECTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, INT64: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each lane computes `ROWS` neighbours along the first axis, which share most of their loads.

    Strides are those of the images, the groups and the axes. With a `VECTOR` above 1, the groups of
    `x` and `weight` are adjacent, in aligned vectors. Each group writes `OUTPUTS` channels.
    """
    lanes, channels, bias_stride = decoded(counts, INT64)
    lanes, channels = lanes // VECTOR * VECTOR, channels // VECTOR * VECTOR
    sizes, out_sizes = decoded(sizes, INT64), decoded(out_sizes, INT64)
    x_strides = decoded(x_strides, INT64, VECTOR)
    weight_strides = decoded(weight_strides, INT64, VECTOR)
    lane = tl.program_id(0).to(lanes.dtype) * BLOCK + tl.arange(0, BLOCK)
    has_lane = lane < lanes

    # Lanes follow the result's order in memory. `step` ends as the stride of its first axis.
    channel, rest = lane % channels, lane // channels if CHANNELS_LAST else lane
    target, step = (channel, channels) if CHANNELS_LAST else (0, 1)
    pixels, taps = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for axis in tl.static_range(len(AXES) - 1, -1, -1):
        count = out_sizes[axis] if axis else tl.cdiv(out_sizes[0], ROWS)
        index, rest = rest % count * (1 if axis else ROWS), rest // count
        pixel, tap = first_term(index // AXES[axis].phases, index % AXES[axis].phases, AXES[axis])
        tap += tl.zeros_like(index)
        pixels, taps = (pixel,) + pixels, (tap,) + taps  # noqa: RUF005
        target, step = target + index * step, step * (out_sizes[axis] if axis else 1)
    target += rest * out_sizes[0] * step
    if not CHANNELS_LAST:
        channel, rest = rest % channels, rest // channels
    group = channel // OUTPUTS
    source = rest * x_strides[0] + group * (1 if VECTOR > 1 else x_strides[1])
    filters = channel % OUTPUTS * weight_strides[0] if OUTPUTS > 1 else 0
    filters += group * (1 if VECTOR > 1 else weight_strides[1])

    FIRST: tl.constexpr = AXES[0]
    FIRST_TERMS: tl.constexpr = FIRST.terms
    acc = ()
    for _ in tl.static_range(ROWS):
        acc += (tl.zeros((BLOCK,), tl.float32),)  # type: ignore[assignment]
    pdl_wait(PDL)
    for other in range(TERMS // FIRST.terms):
        x_at, weight_at, has_tap, is_inside, term = source, filters, has_lane, has_lane, other
        for axis in tl.static_range(len(AXES) - 1, 0, -1):
            at = pixels[axis] + term % AXES[axis].terms * AXES[axis].input_step
            own = taps[axis] + term % AXES[axis].terms * AXES[axis].tap_step
            x_at, weight_at = (
                x_at + at * x_strides[2 + axis],
                weight_at + own * weight_strides[2 + axis],
            )
            has_tap &= own < AXES[axis].taps
            is_inside &= is_within(at, sizes[axis]) & has_tap
            term //= AXES[axis].terms
        values = ()
        for i in tl.static_range((ROWS - 1) * FIRST.stride + FIRST.terms):
            at = pixels[0] + i * FIRST.input_step
            is_loaded = is_inside & is_within(at, sizes[0])
            if FIRST.phases > 1:
                is_loaded &= taps[0] + i * FIRST.tap_step < FIRST.taps
            values += (to_fp32(tl.load(x + (x_at + at * x_strides[2]), is_loaded, 0.0)),)  # type: ignore[assignment]
        for i in tl.static_range(FIRST_TERMS):
            own = taps[0] + i * FIRST.tap_step
            is_loaded = has_tap & (own < FIRST.taps)
            factor = to_fp32(
                tl.load(weight + (weight_at + own * weight_strides[2]), is_loaded, 0.0)
            )
            sums = ()
            for r in tl.static_range(ROWS):
                sums += (tl.fma(values[r * FIRST.stride + i], factor, acc[r]),)  # type: ignore[assignment]
            acc = sums

    addend = 0.0 if bias is None else to_fp32(tl.load(bias + channel * bias_stride))
    for r in tl.static_range(ROWS):
        tl.store(out + (target + r * step), acc[r] + addend, has_lane & (index + r < out_sizes[0]))
