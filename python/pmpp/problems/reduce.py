"""A reduction as rows, each `length` long, and what is computed from each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.geometry import Axis, collapse, misalignment


class Kind(NamedTuple):
    """`finish(sum(term(x - centre)) / divisor)`, by the names in `csrc/kernels/reduce`."""

    centre: str
    term: str
    finish: str
    #: Whether the divisor is the row's length, less `parameter` if the centre is the mean.
    averages: bool = False


KINDS = {
    "sum": Kind("none", "value", "none"),
    "mean": Kind("none", "value", "none", averages=True),
    "mean_square": Kind("none", "square", "none", averages=True),
    "var": Kind("mean", "square", "none", averages=True),
    "std": Kind("mean", "square", "sqrt", averages=True),
    "norm1": Kind("none", "abs", "none"),
    "norm2": Kind("none", "square", "sqrt"),
    "norm": Kind("none", "power", "root"),  # `parameter` is the power.
    "logsumexp": Kind("max", "exp", "log"),
    "softmax": Kind("max", "exp", "softmax"),
    "log_softmax": Kind("max", "exp", "log_softmax"),
    "cumsum": Kind("none", "value", "none"),
}
#: The kinds whose result has the input's shape.
ELEMENTWISE = ("softmax", "log_softmax", "cumsum")
#: A sum in fixed point keeps this many bits below its largest term, which is as good as fp32's.
FIXED_POINT_BITS = 39
#: The longest rows that are summed so. A longer mean is split among CTAs, and summed in a tree.
MAX_FIXED_POINT_SOFTMAX, MAX_FIXED_POINT_MEAN = 1 << 23, 1 << 13


@dataclass(frozen=True)
class ReduceProblem:
    kind: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    length: int
    #: The strides along a row. The second is 0 if a row gives one number.
    x_stride: int
    out_stride: int
    #: The axes that are kept, with the strides of `x` and `out`; the fastest of `x` is first.
    rows: tuple[Axis, ...]
    #: Bytes from the last 16-byte boundary to the first element.
    misalignment: int


def describe(
    out: torch.Tensor,
    x: torch.Tensor,
    *,
    kind: str,
    dim: int,
    keepdim: bool,
    widen: bool,
    parameter: float,
) -> ReduceProblem:
    shape, x_strides, out_strides = list(x.shape), list(x.stride()), list(out.stride())
    length, x_stride = shape.pop(dim), x_strides.pop(dim)
    out_stride = out_strides.pop(dim) if out.dim() == x.dim() else 0
    return ReduceProblem(
        kind=kind,
        dtype=x.dtype,
        out_dtype=out.dtype,
        length=length,
        x_stride=x_stride,
        out_stride=out_stride if kind in ELEMENTWISE else 0,
        rows=collapse(shape, x_strides, out_strides),
        misalignment=misalignment(x),
    )
