"""For each op, how its random cases are drawn and judged."""

from trust.ops import (
    attention,
    attention_backward,
    grayscale,
    grouped,
    layers,
    matmul,
    padding_invariant_bmm,
    reduce,
    routing,
    sample,
    scatter,
    vadd,
)

TRIALS = vadd.TRIALS | grayscale.TRIALS | matmul.TRIALS | grouped.TRIALS | reduce.TRIALS
TRIALS |= padding_invariant_bmm.TRIALS | attention.TRIALS | routing.TRIALS | layers.TRIALS
TRIALS |= attention_backward.TRIALS | sample.TRIALS | scatter.TRIALS
