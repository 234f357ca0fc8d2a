"""A batched product in which leading zeros in a row of `a`, as from left padding, change no bit.

One tensor-core instruction adds `MMA_K` terms, so leading zeros would regroup a row's sum. Here K
is counted from each row's first non-zero term. That term's index modulo `MMA_K` is the row's
*shift*, and a tile takes one pass for each shift among its rows; dense rows all have shift 0. fp32
terms are added one by one, which no zero disturbs.
"""

from collections.abc import Callable

import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div

MMA_K = tl.constexpr(16)
#: One tile for all shapes, so that every row meets the same instructions.
TILE = tl.constexpr(64)


@triton.jit
def _shifts(rows, has_row, K, stride):
    """Each row's shift, or `MMA_K` past the last row."""
    first = tl.where(has_row, K, -1)
    start = tl.zeros_like(K)
    while (start < K) & (tl.max(first) == K):
        k = start + tl.arange(0, TILE)[None, :]
        terms = tl.load(rows[:, None] + k.to(tl.int64) * stride, has_row[:, None] & (k < K), 0.0)
        first = tl.minimum(first, tl.min(tl.where(terms != 0, k, K), 1))
        start += TILE
    return tl.where(has_row, tl.where(first < K, first % MMA_K, 0), MMA_K)


@triton.jit
def _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, origin):
    """Multiplies with K counted from `origin`, which is 0 or negative."""
    BLOCK_K: tl.constexpr = 16 if rows.dtype.element_ty == tl.float32 else 64
    acc = tl.zeros((TILE, TILE), tl.float32)
    for start in range(origin, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        has_term, at = (k >= 0) & (k < K), k.to(tl.int64)
        a = tl.load(rows[:, None] + at[None, :] * a_k, has_row[:, None] & has_term[None, :], 0.0)
        b = tl.load(
            columns[None, :] + at[:, None] * b_k, has_column[None, :] & has_term[:, None], 0.0
        )
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["M"])
def padding_invariant_bmm_kernel(out, a, b, M, N, K, a_batch, a_row, a_k, b_batch, b_k, b_column):
    tiles_n, tiles_m = tl.cdiv(N, TILE), tl.cdiv(M, TILE)
    tile = tl.program_id(0).to(tl.int64)
    batch = tile // tiles_n // tiles_m
    m = tile // tiles_n % tiles_m * TILE + tl.arange(0, TILE)
    n = tile % tiles_n * TILE + tl.arange(0, TILE)
    rows, columns = a + batch * a_batch + m * a_row, b + batch * b_batch + n * b_column
    targets = out + (batch * M + m[:, None]) * N + n[None, :]
    has_row, has_column = m < M, n < N

    if a.dtype.element_ty == tl.float32:
        shifts = tl.where(has_row, 0, MMA_K)
    else:
        shifts = _shifts(rows, has_row, tl.full((), K, tl.int32), a_k)
    if tl.min(shifts) == 0:  # A pass of its own, since only its loads can be vectorised.
        acc = _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, 0)
        tl.store(targets, acc, (shifts == 0)[:, None] & has_column[None, :])
    if a.dtype.element_ty != tl.float32:
        shift = tl.min(tl.where(shifts > 0, shifts, MMA_K))
        while shift < MMA_K:
            shifted_acc = _mainloop(rows, has_row, columns, has_column, K, a_k, b_k, shift - MMA_K)
            tl.store(targets, shifted_acc, (shifts == shift)[:, None] & has_column[None, :])
            shift = tl.min(tl.where(shifts > shift, shifts, MMA_K))


def prepare(problem: tuple[int, ...], card: Card) -> Callable[..., None]:
    """`problem` is the batch, M, N and K, and then the strides of `a` and of `b`."""
    batch, m, n, *_ = problem
    grid = (batch * ceil_div(m, TILE.value) * ceil_div(n, TILE.value),)
    launch = padding_invariant_bmm_kernel[grid]
    return lambda out, a, b, widen: launch(out, a, b, *problem[1:], enable_fp_fusion=False)
