"""The kernels of `sample`, which follow `pmpp/ops/sample/formula.py`.

The first weighs every block of tokens, so that one long row fills the GPU. The second draws a block
and then a token in it. Their only reductions are maxima and integer sums, whose results do not
follow the layout that Triton chooses.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems import sample
from pmpp.triton_ops.matmul.tiles import INTERPRETED, device_function, pdl_wait, to_fp32

BLOCK, UNIT = tl.constexpr(sample.BLOCK), tl.constexpr(sample.UNIT)


@device_function
def _below_peak(x, temperature):
    """`(x - peak) / temperature`, and the peak of each row, which is NaN if the row has one."""
    peak = tl.max(x, 1, keep_dims=True)
    has_nan = tl.max((x != x).to(tl.int32), 1, keep_dims=True) > 0
    scaled = tl.where(x == peak, 0.0, (x - peak) / tl.abs(temperature))
    return scaled, tl.where(has_nan, float("nan"), peak)


@device_function
def _gumbel(seed, step, index):
    low, high, zero = step.to(tl.int32), (step >> 32).to(tl.int32), tl.zeros_like(index)
    bits, _, _, _ = tl.philox(seed, index, zero, low + zero, high + zero)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # This is -log1p(-uniform). Near zero it takes the series, since 1 - uniform would round.
    series = uniform + 0.5 * uniform * uniform
    return -tl.log(tl.where(uniform < 2.0**-8, series, -tl.log(1 - uniform)))


@device_function
def _draw(x, noise, temperature):
    """Each row's winner, or -1 if it has none. Of equal scores, the first wins."""
    scaled, peak = _below_peak(x, temperature)
    return tl.where(peak > -float("inf"), tl.argmax(scaled + noise, 1)[:, None], -1)


@triton.jit
def weigh_blocks_kernel(
    peaks, totals, logits, temperature, vocabulary, blocks, row_stride, column_stride,
    PDL: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0)
    column = at % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    logits += (at // blocks).to(tl.int64) * row_stride + column.to(tl.int64) * column_stride

    pdl_wait(PDL)
    x = tl.where(column < vocabulary, to_fp32(tl.load(logits, column < vocabulary)), -float("inf"))
    scaled, peak = _below_peak(x, temperature)
    total = tl.sum((tl.exp(scaled) * (1 / UNIT)).to(tl.int64), 1, keep_dims=True)
    place = at + tl.zeros((1, 1), tl.int32)
    tl.store(peaks + place, peak)
    tl.store(totals + place, total.to(tl.float32) * UNIT)


@triton.jit(do_not_specialize=["rows", "vocabulary", "blocks"])
def sample_kernel(
    out, logits, seeds, steps, peaks, totals, temperature, rows, vocabulary, blocks, row_stride,
    column_stride, out_stride, seeds_stride, steps_stride, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < rows

    pdl_wait(PDL)
    seed = tl.load(seeds + row * seeds_stride, is_row, 0)
    step = tl.load(steps + row * steps_stride, is_row, 0)
    if peaks is None:
        block = tl.zeros((ROWS, 1), tl.int32)
    else:
        each = tl.arange(0, BLOCKS)[None, :]
        at, is_block = row * blocks + each, is_row & (each < blocks)
        weights = tl.log(tl.load(totals + at, is_block, 1.0)) + _gumbel(seed, step, each + BLOCK)
        block = _draw(tl.load(peaks + at, is_block, -float("inf")), weights, temperature)

    lane = tl.arange(0, COLUMNS)[None, :]
    column = block.to(tl.int64) * BLOCK + lane
    inside = is_row & (block >= 0) & (column < vocabulary)
    x = to_fp32(tl.load(logits + row * row_stride + column * column_stride, inside))
    token = _draw(tl.where(inside, x, -float("inf")), _gumbel(seed, step, lane), temperature)
    tl.store(out + row * out_stride, tl.where(token < 0, -1, block * BLOCK + token), is_row)


def prepare(problem: sample.Problem, card: Card) -> Callable[..., None]:
    rows, vocabulary, logits_strides, vector_strides = problem
    blocks = ceil_div(vocabulary, sample.BLOCK)
    columns = min(triton.next_power_of_2(vocabulary), sample.BLOCK)
    tile = sample.BLOCK // columns, columns, triton.next_power_of_2(blocks)
    pdl = card.arch >= 90 and not INTERPRETED.value
    weigh, draw = weigh_blocks_kernel[(rows * blocks,)], sample_kernel[(ceil_div(rows, tile[0]),)]
    sizes = vocabulary, blocks, *logits_strides
    options = {"launch_pdl": pdl, "enable_fp_fusion": False}

    def launch(out: Any, logits: Any, seeds: Any, steps: Any, *, temperature: float) -> None:
        scratch = [None, None]
        if blocks > 1:
            scratch = [out.new_empty(rows * blocks, dtype=torch.float32) for _ in scratch]
            weigh(*scratch, logits, temperature, *sizes, pdl, num_warps=2, **options)
        tensors = out, logits, seeds, steps, *scratch
        draw(*tensors, temperature, rows, *sizes, *vector_strides, *tile, pdl, **options)

    return launch
