"""A batched product in which leading zeros in a row of `a`, as from left padding, change no bit.

One tensor-core instruction adds `MMA_K` terms, so leading zeros would regroup a row's sum. Here K
is counted from each row's first non-zero term. That term's index modulo `MMA_K` is the row's
*shift*, and a tile takes one pass for each shift among its rows; dense rows all have shift 0. fp32
terms are added one by one, which no zero disturbs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div

MMA_K = tl.constexpr(16)


class Config(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int


#: One tile for all 16-bit shapes, so that every row meets the same instructions.
_MMA_CONFIG = Config(64, 64, 64, 4)
#: The largest first. Small tiles spread a few long sums over the card.
_FMA_CONFIGS = Config(128, 64, 16, 4), Config(16, 64, 32, 2), Config(16, 16, 64, 4)


@triton.jit
def _shifts(rows, has_row, K, stride, BLOCK_K: tl.constexpr):
    """Each row's shift, or `MMA_K` past the last row."""
    first = tl.where(has_row, K, -1)
    start = tl.zeros_like(K)
    while (start < K) & (tl.max(first) == K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        is_open = (first == K)[:, None] & (k < K)
        terms = tl.load(rows[:, None] + k.to(tl.int64) * stride, is_open, 0.0)
        first = tl.minimum(first, tl.min(tl.where(terms != 0, k, K), 1))
        start += BLOCK_K
    return tl.where(has_row, tl.where(first < K, first % MMA_K, 0), MMA_K)


@triton.jit
def _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, origin, BLOCK_K: tl.constexpr):
    """Multiplies with K counted from `origin`, which is 0 or negative."""
    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(origin, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        has_term, at = (k >= 0) & (k < K), k.to(tl.int64)
        a = tl.load(rows[:, None] + at[None, :] * a_k, has_row[:, None] & has_term[None, :], 0.0)
        b = tl.load(
            columns[None, :] + at[:, None] * b_k, has_column[None, :] & has_term[:, None], 0.0
        )
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["M", "tiles_m"])
def padding_invariant_bmm_kernel(
    out, a, b, M, N, K, a_batch, a_row, a_k, b_batch, b_k, b_column, tiles_m,
    INTERLEAVE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tiles_n, tile = tl.cdiv(N, BLOCK_N), tl.program_id(0)
    batch = (tile // tiles_n // tiles_m).to(tl.int64)
    m = tile // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    if INTERLEAVE:  # Under a sliding window, rows that are `MMA_K` apart have the same shift.
        runs = tl.cdiv(M, MMA_K)
        m = tl.where(m < runs * MMA_K, m % runs * MMA_K + m // runs, M)
    m, n = m.to(tl.int64), (tile % tiles_n).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, columns = a + batch * a_batch + m * a_row, b + batch * b_batch + n * b_column
    targets = out + (batch * M + m[:, None]) * N + n[None, :]
    has_row, has_column = m < M, n < N

    if a.dtype.element_ty == tl.float32:
        acc = _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, 0, BLOCK_K)
        tl.store(targets, acc, has_row[:, None] & has_column[None, :])
    else:
        shifts = _shifts(rows, has_row, tl.full((), K, tl.int32), a_k, BLOCK_K)
        if tl.min(shifts) == 0:  # A pass of its own, since only its loads can be vectorised.
            acc = _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, 0, BLOCK_K)
            tl.store(targets, acc, (shifts == 0)[:, None] & has_column[None, :])
        shift = tl.min(tl.where(shifts > 0, shifts, MMA_K))
        while shift < MMA_K:
            origin = shift - MMA_K
            shifted = _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, origin, BLOCK_K)
            tl.store(targets, shifted, (shifts == shift)[:, None] & has_column[None, :])
            shift = tl.min(tl.where(shifts > shift, shifts, MMA_K))


def prepare(
    problem: tuple[Any, ...], card: Card, config: Config | None = None
) -> Callable[..., None]:
    """`problem` is the dtype, the batch, M, N and K, and then the strides of `a` and of `b`."""
    dtype, batch, m, n, _, _, _, a_k, *_ = problem

    def tiles(config: Config) -> int:
        return batch * ceil_div(m, config.BLOCK_M) * ceil_div(n, config.BLOCK_N)

    def suits(config: Config) -> bool:
        is_filled = 2 * max(m, 16) > config.BLOCK_M and 2 * max(n, 64) > config.BLOCK_N
        return is_filled and tiles(config) >= card.num_sms

    is_fp32 = dtype == torch.float32
    config = config or (
        next(filter(suits, _FMA_CONFIGS), _FMA_CONFIGS[-1]) if is_fp32 else _MMA_CONFIG
    )
    launch = padding_invariant_bmm_kernel[(tiles(config),)]
    sizes = *problem[2:], ceil_div(m, config.BLOCK_M)
    options = {"INTERLEAVE": not is_fp32 and a_k == 1, **config._asdict()}
    return lambda out, a, b, widen: launch(out, a, b, *sizes, **options, enable_fp_fusion=False)
