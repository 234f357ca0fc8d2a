"""A batched product that groups each row's terms from its first one other than zero.

Tensor cores add 16 terms at a time, so zeros before a row would regroup its sum. A tile takes one
pass for each place in a group at which some of its rows start; dense rows all share the first.
fp32 terms are added one by one, which no zero disturbs.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems.padding_invariant_bmm import BmmProblem

GROUP = tl.constexpr(16)
#: One tile for all shapes, so that every row meets the same instructions.
TILE = tl.constexpr(64)


@triton.jit
def _phases(rows, has_row, K, step):
    """The place in a group of each row's first term other than zero; `GROUP` for no row."""
    first = tl.where(has_row, K, -1)
    start = tl.zeros_like(K)
    while (start < K) & (tl.max(first) == K):
        k = start + tl.arange(0, TILE)[None, :]
        terms = tl.load(rows[:, None] + k.to(tl.int64) * step, has_row[:, None] & (k < K), 0.0)
        first = tl.minimum(first, tl.min(tl.where(terms != 0, k, K), 1))
        start += TILE
    return tl.where(has_row, tl.where(first < K, first % GROUP, 0), GROUP)


@triton.jit
def _sums(rows, has_row, columns, has_column, K, a_step, b_step, origin):
    """Groups the terms from `origin`, which is at or before the first."""
    DEPTH: tl.constexpr = 16 if rows.dtype.element_ty == tl.float32 else 64
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(origin, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        has_term, at = (k >= 0) & (k < K), k.to(tl.int64)
        a = tl.load(rows[:, None] + at[None, :] * a_step, has_row[:, None] & has_term[None, :], 0.0)
        b = tl.load(
            columns[None, :] + at[:, None] * b_step, has_column[None, :] & has_term[:, None], 0.0
        )
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["M"])
def anchored_kernel(out, a, b, M, N, K, a_batch, a_row, a_step, b_batch, b_step, b_column):
    across, down = tl.cdiv(N, TILE), tl.cdiv(M, TILE)
    tile = tl.program_id(0).to(tl.int64)
    batch = tile // across // down
    m = tile // across % down * TILE + tl.arange(0, TILE)
    n = tile % across * TILE + tl.arange(0, TILE)
    rows, columns = a + batch * a_batch + m * a_row, b + batch * b_batch + n * b_column
    targets = out + (batch * M + m[:, None]) * N + n[None, :]
    has_row, has_column = m < M, n < N

    if a.dtype.element_ty == tl.float32:
        phases = tl.where(has_row, 0, GROUP)
    else:
        phases = _phases(rows, has_row, tl.full((), K, tl.int32), a_step)
    if tl.min(phases) == 0:  # Apart from the other passes, since its loads can be whole vectors.
        sums = _sums(rows, has_row, columns, has_column, K, a_step, b_step, 0)
        tl.store(targets, sums, (phases == 0)[:, None] & has_column[None, :])
    if a.dtype.element_ty != tl.float32:
        phase = tl.min(tl.where(phases > 0, phases, GROUP))
        while phase < GROUP:
            shifted = _sums(rows, has_row, columns, has_column, K, a_step, b_step, phase - GROUP)
            tl.store(targets, shifted, (phases == phase)[:, None] & has_column[None, :])
            phase = tl.min(tl.where(phases > phase, phases, GROUP))


def prepare(problem: BmmProblem, card: Card) -> Callable[..., None]:
    count, rows, columns, terms = problem.sizes
    launch = anchored_kernel[(count * ceil_div(rows, TILE.value) * ceil_div(columns, TILE.value),)]

    def run(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, widen: bool) -> None:
        launch(out, a, b, rows, columns, terms, *problem.strides, enable_fp_fusion=False)

    return run
