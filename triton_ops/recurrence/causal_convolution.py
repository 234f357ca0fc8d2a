"""The kernel of `_causal_convolution`. An output is one chain of fp32 FMAs, oldest token first."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.triton_ops.matmul.tiles import INTERPRETED, pdl_wait, to_fp32

#: A program's channels, and its tokens unless there is only one.
_BLOCK, _TOKENS = 512, 12


@triton.jit(do_not_specialize=["tokens", "first", "sequence_batch"])
def causal_convolution_kernel(
    out, x, weight, bias, sequences, channels, tokens, first, x_batch, x_channel, x_token,
    weight_channel, weight_tap, bias_channel, sequence_batch, sequence_token, TAPS: tl.constexpr,
    SILU: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program loads all that its `TOKENS` tokens need before it stores any."""
    blocks, spans = tl.cdiv(channels, BLOCK), tl.cdiv(tokens - first, TOKENS)
    program = tl.program_id(0).to(tl.int64)
    channel = program % blocks * BLOCK + tl.arange(0, BLOCK)
    start, batch = first + program // blocks % spans * TOKENS, program // blocks // spans
    has_channel = channel < channels
    x += batch * x_batch + channel * x_channel
    out += (batch * (tokens - first) - first) * channels + channel

    pdl_wait(PDL)
    addend = 0.0 if bias is None else to_fp32(tl.load(bias + channel * bias_channel, has_channel))
    factors, rows, numbers = (), (), ()
    for tap in tl.static_range(TAPS):
        at = channel * weight_channel + tap * weight_tap
        factors += (to_fp32(tl.load(weight + at, has_channel)),)  # type: ignore[assignment]
    for i in tl.static_range(TAPS - 1 + TOKENS):
        token = start - (TAPS - 1) + i
        nearest = tl.minimum(tl.maximum(token, 0), tokens - 1)
        is_loaded = channel < tl.where(token == nearest, channels, 0)
        rows += (tl.load(x + token * x_token, is_loaded, 0.0),)  # type: ignore[assignment]
        if sequences is not None:
            number = tl.load(sequences + batch * sequence_batch + nearest * sequence_token)
            numbers += (number,)  # type: ignore[assignment]
    for i in tl.static_range(TOKENS):
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            term = to_fp32(rows[i + tap])
            if sequences is not None:
                term = tl.where(numbers[i + tap] == numbers[i + TAPS - 1], term, 0.0)
            total = tl.fma(term, factors[tap], total)
        total += addend
        if SILU:
            total /= 1.0 + tl.exp(-total)
        is_stored = channel < tl.where(start + i < tokens, channels, 0)
        tl.store(out + (start + i) * channels, total, is_stored)


def prepare(problem: tuple[Any, ...], card: Card) -> Callable[..., None]:
    (batch, channels, tokens), taps, x_strides, strides = problem
    pdl = card.arch >= 90 and not INTERPRETED.value

    def launch(out: Any, *tensors: Any, first: int, silu: bool) -> None:
        span = 1 if tokens - first == 1 else _TOKENS
        grid = (batch * ceil_div(tokens - first, span) * ceil_div(channels, _BLOCK),)
        causal_convolution_kernel[grid](
            out, *tensors, channels, tokens, first, *x_strides, *strides, taps, silu, _BLOCK,
            span, pdl, launch_pdl=pdl, enable_fp_fusion=False,
        )  # fmt: skip

    return launch
