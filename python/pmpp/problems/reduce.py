"""A reduction as rows, each of one or more axes, and what is computed from each."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.geometry import Axis, collapse, misalignment


class Kind(NamedTuple):
    """`finish(sum(term(x, centre)) / divisor)`, by the names in `csrc/kernels/reduce`."""

    centre: str
    term: str
    finish: str
    #: Whether the divisor is the row's length, less `parameter` if the centre is the mean.
    averages: bool = False


KINDS = {
    "sum": Kind("none", "value", "none"),
    "nansum": Kind("none", "not_nan", "none"),
    "mean": Kind("none", "value", "none", averages=True),
    "mean_square": Kind("none", "square", "none", averages=True),
    "var": Kind("mean", "deviation", "none", averages=True),
    "std": Kind("mean", "deviation", "sqrt", averages=True),
    "norm0": Kind("none", "not_zero", "none"),
    "norm1": Kind("none", "abs", "none"),
    "norm2": Kind("none", "square", "sqrt"),
    "norm": Kind("none", "power", "root"),  # `parameter` is the power.
    "logsumexp": Kind("max", "exp", "log"),
    "softmax": Kind("max", "exp", "softmax"),
    "log_softmax": Kind("max", "exp", "log_softmax"),
    "cumsum": Kind("none", "value", "none"),
}
#: The kinds whose result has the input's shape. Their rows have one axis.
ELEMENTWISE = ("softmax", "log_softmax", "cumsum")
#: A sum in fixed point keeps this many bits below its largest term, which is as good as fp32's.
FIXED_POINT_BITS = 39
#: The longest rows that are summed so. A longer one is split among CTAs, and summed in a tree.
MAX_FIXED_POINT_SOFTMAX, MAX_FIXED_POINT_MEAN = 1 << 23, 1 << 13


@dataclass(frozen=True)
class ReduceProblem:
    kind: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    #: The axes within a row, in order, with the strides of `x` and `out`. The second is 0 if a row
    #: gives one number.
    axes: tuple[Axis, ...]
    #: The axes that are kept, with the same strides; the fastest of `x` is first.
    rows: tuple[Axis, ...]
    #: Bytes from the last 16-byte boundary to the first element.
    misalignment: int

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.axes)


def describe(
    out: torch.Tensor, x: torch.Tensor, *, kind: str, dim: int, axes: int, **_: object
) -> ReduceProblem:
    shape, x_strides, out_strides = list(x.shape), list(x.stride()), list(out.stride())
    out_stride = out_strides[dim] if kind in ELEMENTWISE else 0
    within = slice(dim, dim + axes)
    row = [Axis(n, (x, out_stride)) for n, x in zip(shape[within], x_strides[within], strict=True)]
    for each in shape, x_strides, *[out_strides] * (out.dim() == x.dim()):
        del each[within]
    return ReduceProblem(
        kind=kind,
        dtype=x.dtype,
        out_dtype=out.dtype,
        axes=tuple([axis for axis in row if axis.size > 1] or row[:1]),
        rows=collapse(shape, x_strides, out_strides),
        misalignment=misalignment(x),
    )
