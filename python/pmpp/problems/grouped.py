"""A grouped or gated product, as a matmul problem with two additions."""

import math
from dataclasses import dataclass, fields, replace

import torch

from pmpp.core.geometry import broadcast_strides, ceil_div, misalignment, size_class
from pmpp.problems import matmul
from pmpp.problems.matmul import MatmulProblem, Matrices

#: Offsets are int32, and kernels step a tile past the last row.
MAX_ROWS = 1 << 30


@dataclass(frozen=True)
class GroupedProblem(MatmulProblem):
    """`activation(a @ b + bias)`, times `a @ up` if there is one. It has no residual.

    With offsets, `batch` is `(groups,)`. `a` and `out` are then one matrix of `m` rows, with a
    batch stride of 0, and each group takes only its own rows. A group ends at its offset, clamped
    to at least the end before it and at most `m`; rows past the last end are zero. `k` and `groups`
    may be 0.
    """

    #: Laid out like `b`, which is then the argument `gate`.
    up: Matrices | None
    #: In elements; None without offsets.
    offsets_stride: int | None
    #: Whether `a @ b` and `a @ up` are results too, "second" and "third", laid out as `out` is.
    stores_aux: bool = False

    @property
    def is_grouped(self) -> bool:
        return self.offsets_stride is not None

    @property
    def groups(self) -> int:
        return self.batch[0] if self.is_grouped else 1

    @property
    def b_name(self) -> str:
        """The argument that `b` describes."""
        return "b" if self.up is None else "gate"

    @property
    def weights(self) -> int:
        return 1 if self.up is None else 2

    def most_row_tiles(self, height: int) -> int:
        """A bound on the tiles down all matrices or groups, whatever the offsets are."""
        if not self.is_grouped:
            return ceil_div(self.m, height) * math.prod(self.batch)
        return min((self.m + self.groups * (height - 1)) // height, self.m)

    def likely_row_tiles(self, height: int) -> float:
        """The same for `m`'s size class, if each row picks its group at random."""
        rows = size_class(self.m)
        if self.groups <= 1:
            return ceil_div(rows, height) * math.prod(self.batch)
        used = self.groups * (1 - (1 - 1 / self.groups) ** rows)
        return max(used, (rows + used * (height - 1) / 2) / height)


def describe(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    up: torch.Tensor | None = None,
    *,
    activation: str | None,
    out_dtype: torch.dtype | None = None,
) -> GroupedProblem:
    """The problem for a checked call with a non-empty `out`."""
    if offsets is not None and a.shape[0] > MAX_ROWS:
        raise ValueError(f"pmpp: a has {a.shape[0]} rows; with offsets the most is {MAX_ROWS}")
    one_matrix = b if offsets is None else torch.empty(b.shape[1:], dtype=b.dtype, device="meta")
    dense = matmul.describe(
        out, a, one_matrix, None, None, activation=activation, out_dtype=None, batch_invariant=True
    )
    batch = dense.batch if offsets is None else (b.shape[0],)

    problem = GroupedProblem(
        **{field.name: getattr(dense, field.name) for field in fields(dense)},
        up=None if up is None else matrices(up, batch),
        offsets_stride=None if offsets is None else offsets.stride(0),
    )
    if offsets is None:
        return problem
    return replace(
        problem,
        batch=batch,
        a=matrices(a, batch),
        b=matrices(b, batch),
        out=matrices(out, batch),
        bias=None if bias is None else matrices(bias.unsqueeze(1), batch),
    )


def matrices(tensor: torch.Tensor, batch: tuple[int, ...]) -> Matrices:
    *steps, down, across = broadcast_strides(tensor, (*batch, *tensor.shape[-2:]))
    return Matrices(tensor.dtype, down, across, tuple(steps), misalignment(tensor))
