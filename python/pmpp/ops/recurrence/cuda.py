"""Plans the one launch of `_linear_attention`."""

import enum
import math
from typing import Any, NamedTuple

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div, misalignment
from pmpp.core.plan import Buffer, Plan, Step

#: In the order of `Dtype` in the kernel.
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: The widest key.
MOST_ROWS = 256

_BUFFERS = ("q", "k", "v", "g", "beta", "state", "sequences", "out", "second")
#: The lanes that share a column, and the columns of a CTA for each of a lane's.
_PARTS, _LANE_GROUPS = 8, 16


class Vectors(enum.IntEnum):
    """The axis along which a state is made of aligned vectors. As in the kernel."""

    NONE = 0
    ROWS = 1
    COLUMNS = 2


class RecurrenceProblem(NamedTuple):
    rule: str
    batch: int
    tokens: int
    heads: int
    heads_per_key: int
    rows: int
    columns: int
    #: Four for each of `_BUFFERS`.
    strides: tuple[int, ...]
    dtype: int
    fp32_out: bool
    state_vectors: Vectors
    final_vectors: Vectors
    fp32_beta: bool
    normalize: bool
    is_aligned: bool


def describe(results: tuple[torch.Tensor, ...], *tensors: Any, **options: Any) -> RecurrenceProblem:
    (q, k, v, g, beta, state, sequences), (out, final) = tensors, results
    for name, tensor in zip("qkvg", tensors, strict=False):
        if tensor.stride(3) != 1 and tensor.shape[3] > 1:
            raise Unsupported(f"{name} has strides {tensor.stride()}; the last must be 1")
    if options["transposed"]:
        state, final = None if state is None else state.mT, final.mT
    every = q, k, v, g, beta, state, sequences, out, final
    strides = [(*(() if t is None else t.stride()), 0, 0, 0, 0)[:4] for t in every]
    batch, tokens, heads, columns = v.shape
    return RecurrenceProblem(
        "add" if not options["delta"] else "delta" if g.shape[3] == 1 else "row_delta",
        batch,
        tokens,
        heads,
        heads // q.shape[2],
        q.shape[3],
        columns,
        sum(strides, ()),
        DTYPES.index(q.dtype),
        out.dtype == torch.float32,
        _vectors(state),
        _vectors(final),
        beta.dtype == torch.float32,
        options["normalize"],
        all(_has_runs(each, 3) for each in (q, k, v, g)[: 3 + (g.shape[3] > 1)]),
    )


def _has_runs(tensor: torch.Tensor, axis: int) -> bool:
    """Whether it is made of aligned runs of four elements along `axis`."""
    others = (step for at, step in enumerate(tensor.stride()) if at != axis)
    is_aligned = misalignment(tensor) % (4 * tensor.itemsize) == 0
    return is_aligned and tensor.stride(axis) == 1 and math.gcd(4, tensor.shape[axis], *others) == 4


def _vectors(state: torch.Tensor | None) -> Vectors:
    if state is not None and _has_runs(state, 3):
        return Vectors.COLUMNS
    return Vectors.ROWS if state is not None and _has_runs(state, 2) else Vectors.NONE


def plan(problem: RecurrenceProblem, card: Card) -> Plan:
    if problem.rows > MOST_ROWS:
        raise Unsupported(f"a key has {problem.rows} elements; the most is {MOST_ROWS}")
    rows = 16 if problem.rows <= 16 * _PARTS else 32
    # Four columns share more of a lane's loads, and two give twice as many CTAs.
    ctas = problem.batch * problem.heads * ceil_div(problem.columns, 2 * _LANE_GROUPS)
    columns = 4 if rows == 16 and ctas > card.num_sms and problem.columns > 2 * _LANE_GROUPS else 2
    is_square = problem.rows == problem.columns == rows * _PARTS
    is_dense = problem.state_vectors == problem.final_vectors == Vectors.COLUMNS and all(
        problem.strides[4 * _BUFFERS.index(name) + 2] == problem.columns
        for name in ("state", "second")
    )
    is_16bit = DTYPES[problem.dtype] != torch.float32
    settings = problem._asdict()
    settings["decodes"] = (
        problem.tokens == 1 and is_square and is_dense and is_16bit and problem.is_aligned
    )
    name = f"recurrence_{settings.pop('rule')}_{rows}x{columns}"
    return Plan([Step(name, [*map(Buffer, _BUFFERS)], settings)])
