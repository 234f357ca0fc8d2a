"""The online softmax, whose arithmetic fixes a row's bits.

A row's *state* is `acc`, its weighted sum of values; `row_max`, its largest score; and `row_sum`,
the sum of its exponentials. Both sums are relative to `row_max`, and scores are in base 2. Kernels
that use this are compiled without FMA contraction, so only `tl.fma` fuses.
"""

import triton.language as tl

from pmpp.triton_ops.matmul.tiles import device_function

LN_2 = tl.constexpr(0.6931471805599453)


@device_function
def empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    acc = tl.full([ROWS, COLUMNS], 0, tl.float32)
    return acc, tl.full([ROWS], float("-inf"), tl.float32), tl.full([ROWS], 0, tl.float32)


@device_function
def safe_max(row_max):
    """`row_max`, or 0 for a fully masked row, where subtracting minus infinity would give NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@device_function
def row_sums(p):
    """Sums rows in a fixed tree. One `tl.sum` would add in the order of the tile's layout."""
    ROWS: tl.constexpr = p.shape[0]
    for _ in tl.static_range(8):
        if p.shape[1] > 8:
            p = tl.sum(tl.reshape(p, [ROWS, 2, p.shape[1] // 2]), 1)
    # A thread holds neighbouring columns, so adding those first saves shuffles.
    return tl.sum(tl.sum(tl.sum(tl.reshape(p, [ROWS, 2, 2, 2]), 3), 2), 1)


@device_function
def cap(scores, scale, softcap):
    """`softcap` times the tanh of the scaled scores over it. Both factors are in base 2."""
    power = tl.exp2(scores * (2 / LN_2 * scale / softcap))
    return (1 - 2 / (power + 1)) * softcap


@device_function
def screen(values, scores, row_sum):
    """Clears the values that are not finite, and makes NaN the sums of the rows that see them."""
    is_finite = tl.abs(values.to(tl.float32)) < float("inf")
    is_bad = tl.min(is_finite.to(tl.int32), 1) == 0
    sees_bad = tl.max(((scores > float("-inf")) & is_bad[None, :]).to(tl.int32), 1) != 0
    cleared = tl.where(is_finite, values, tl.zeros_like(values))
    return cleared, tl.where(sees_bad, float("nan"), row_sum)


@device_function
def combine(acc, row_max, row_sum, other_acc, other_max, other_sum):
    """The state after one more chunk. An empty state on either side changes nothing."""
    new_max = tl.maximum(row_max, other_max)
    old, new = tl.exp2(row_max - safe_max(new_max)), tl.exp2(other_max - safe_max(new_max))
    acc = tl.fma(other_acc, new[:, None], acc * old[:, None])
    return acc, new_max, tl.fma(other_sum, new, row_sum * old)


@device_function
def finish(acc, row_max, row_sum):
    """A state's result and its natural log-sum-exp. Both are zero for a row that saw no key."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    # Adding zero turns -0 into +0, as `combine` does, so an empty chunk changes no bit.
    return acc * (1.0 / row_sum)[:, None] + 0.0, (safe_max(row_max) + tl.log2(row_sum)) * LN_2
