"""Plans the one launch of `_linear_attention`."""

import enum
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
    out_dtype: int
    state_vectors: Vectors
    final_vectors: Vectors
    fp32_beta: bool
    normalize: bool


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
        DTYPES.index(out.dtype),
        _vectors(state),
        _vectors(final),
        beta.dtype == torch.float32,
        options["normalize"],
    )


def _vectors(state: torch.Tensor | None) -> Vectors:
    if state is not None and not misalignment(state):
        for axis, kind in (3, Vectors.COLUMNS), (2, Vectors.ROWS):
            others = (step for at, step in enumerate(state.stride()) if at != axis)
            if state.stride(axis) == 1 and not any(n % 4 for n in (state.shape[axis], *others)):
                return kind
    return Vectors.NONE


def plan(problem: RecurrenceProblem, card: Card) -> Plan:
    if problem.rows > MOST_ROWS:
        raise Unsupported(f"a key has {problem.rows} elements; the most is {MOST_ROWS}")
    rows = 16 if problem.rows <= 16 * _PARTS else 32
    # Four columns share more of a lane's loads, and two give twice as many CTAs.
    ctas = problem.batch * problem.heads * ceil_div(problem.columns, 2 * _LANE_GROUPS)
    columns = 4 if rows == 16 and ctas > card.num_sms and problem.columns > 2 * _LANE_GROUPS else 2
    settings = problem._asdict()
    # One warp stages four tokens. With no idle warps, an SM holds more states in flight.
    settings["producers"] = 32 if problem.tokens <= 4 else 128
    name = f"recurrence_{settings.pop('rule')}_{rows}x{columns}"
    return Plan([Step(name, [*map(Buffer, _BUFFERS)], settings)])
