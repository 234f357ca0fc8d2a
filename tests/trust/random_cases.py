"""Seeded random cases. A case depends only on its number, and on whether it is for a GPU."""

from trust.cases import Case
from trust.draws import FAMILY, Draws
from trust.ops import TRIALS

#: Each op's turns on the CUDA and Triton back ends. Triton's are few, since each must compile.
_SHARES = {
    "vadd": (4, 2),
    "grayscale": (3, 2),
    "matmul": (11, 2),
    "_matmul_activated": (1, 0),
    "_joined_matmul": (1, 0),
    "grouped_matmul": (4, 1),
    "gated_matmul": (3, 1),
    "sample": (0, 1),
    "_gated_matmul_with_sums": (1, 0),
    "_grouped_over_k": (1, 1),
    "_spread_tokens": (1, 0),
    "_combine_rows": (1, 0),
    "_reduce": (2, 0),
    "_anchored_bmm": (0, 1),
    "_convolution": (0, 2),
    "_batch_norm": (0, 1),
    "_scatter_sum": (0, 1),
    "_causal_convolution": (0, 1),
    "_linear_attention": (2, 0),
    "_attention": (3, 1),
    "_attention_backward": (2, 1),
    "_attention_mask_gradient": (0, 1),
    "_mask_extents": (1, 1),
}
#: The op and back end of each run of `FAMILY` numbers.
TURNS = [
    (op, backend)
    for op, shares in _SHARES.items()
    for backend, share in zip(("cuda", "triton"), shares, strict=True)
    for _ in range(share)
]


def turn_of(number):
    return TURNS[number // FAMILY % len(TURNS)]


def case(number, device="cuda", op=None, backend=None):
    """Case `number`. `op` and `backend` replace those that the number stands for."""
    usual_op, usual_backend = turn_of(number)
    op, backend = op or usual_op, backend or usual_backend
    fields = TRIALS[op].draw(Draws(number, device, backend))
    return Case(f"case {number} ({backend} {op})", op, backend, seed=number, **fields)
