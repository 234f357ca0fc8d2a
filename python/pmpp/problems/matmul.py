"""A matmul call as a batch of M×K by K×N products."""

import os
from dataclasses import dataclass

import torch

from pmpp.core.geometry import Axis, broadcast_strides, collapse, misalignment, size_class

#: As for cuBLAS, it outranks torch's setting. It is read once, since cached plans depend on it.
_TF32_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
#: Chunks are added in order from +0 in groups of this many, and the groups' sums likewise.
RADIX = 32
#: The bytes of a row of `a` in one chunk, for N up to each width. Short chunks spread a thin
#: product over the card, and these keep its partial sums smaller than its operands.
_CHUNK_BYTES = ((384, 4 << 10), (768, 8 << 10))
#: No chunk has fewer terms, so the scores of embeddings up to this long do not follow N.
_SHORTEST_CHUNK = 2048
#: Tensor cores truncate as they add. Over this many bytes one accumulator drifts by 5e-4, and
#: over the fewer that N up to 256 is held to, by 7e-5.
_LONGEST_BYTES = 256 << 10
_LONGEST_THIN_BYTES = ((256, 32 << 10),)
#: Up to this N or K, fp32 keeps its accuracy even where TF32 is allowed.
_FULL_ACCURACY_SIZE = 32


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices at a tensor's address. Strides are in elements.

    A stride is 0 along a dimension that is broadcast or has size one.
    """

    dtype: torch.dtype
    row_stride: int
    column_stride: int
    #: One for each of the problem's `batch` sizes.
    batch_strides: tuple[int, ...]
    #: Bytes from the last 16-byte boundary to the first element.
    misalignment: int


@dataclass(frozen=True)
class MatmulProblem:
    """`out = activation(a @ b + bias) + residual`, with `bias` and `residual` broadcast to `out`.

    Vectors have become matrices, batch dimensions are collapsed, and one that only `a`'s rows
    continue is folded into `m`. Only `k` may be 0.
    """

    m: int
    n: int
    k: int
    #: Fastest first; empty for a single product.
    batch: tuple[int, ...]
    a: Matrices
    b: Matrices
    out: Matrices
    bias: Matrices | None
    residual: Matrices | None
    activation: str | None
    batch_invariant: bool
    #: Whether the operands are fp32 and torch's precision setting allows TF32.
    tf32: bool

    @property
    def uses_tf32(self) -> bool:
        """A thin product gains nothing from TF32, and a short sum does not average its error."""
        return self.tf32 and self.n > _FULL_ACCURACY_SIZE and self.k > _FULL_ACCURACY_SIZE

    @property
    def chunk(self) -> int:
        """The terms that are summed in order from zero: a power of two, whatever M and K are.

        Without batch invariance it is the most that accuracy allows, and a back end may take fewer.
        """
        sizes = _CHUNK_BYTES if self.batch_invariant else _LONGEST_THIN_BYTES
        size = next((size for width, size in sizes if self.n <= width), _LONGEST_BYTES)
        return max(size // self.a.dtype.itemsize, _SHORTEST_CHUNK)


def batch_class(size: int) -> int:
    """As `size_class`, but a small batch is its own, since rounding would multiply the work."""
    return size if size <= 8 else size_class(size)


def describe(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    *,
    activation: str | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
) -> MatmulProblem:
    """The problem for a checked call with a non-empty `out`."""
    has_rows, has_columns = a.dim() > 1, b.dim() > 1
    batch = tuple(out.shape[: out.dim() - has_rows - has_columns])
    m, n, k = a.shape[-2] if has_rows else 1, b.shape[-1] if has_columns else 1, a.shape[-1]

    def like_out(tensor: torch.Tensor) -> tuple[int, ...]:
        steps = broadcast_strides(tensor, out.shape)
        row = steps[len(batch)] if has_rows else 0
        return (*steps[: len(batch)], row, steps[-1] if has_columns else 0)

    given = {"out": out, "a": a, "b": b, "bias": bias, "residual": residual}
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    strides = {name: like_out(x) for name, x in tensors.items() if name not in ("a", "b")}
    strides["a"] = broadcast_strides(a, (*batch, m, k))
    strides["b"] = (
        broadcast_strides(b, (*batch, k, n))
        if has_columns
        else (*broadcast_strides(b, (*batch, k)), 0)
    )

    # `b` goes last, and does not move from one row of the result to the next.
    names = [*(name for name in tensors if name != "b"), "b"]
    rows, axes = _fold_rows(
        Axis(m, (*(strides[name][-2] for name in names[:-1]), 0)),
        collapse(batch, *(strides[name][:-2] for name in names)),
    )

    def matrices(name: str) -> Matrices:
        index = names.index(name)
        return Matrices(
            dtype=tensors[name].dtype,
            row_stride=strides["b"][-2] if name == "b" else rows.strides[index],
            column_stride=strides[name][-1],
            batch_strides=tuple(axis.strides[index] for axis in axes),
            misalignment=misalignment(tensors[name]),
        )

    return MatmulProblem(
        m=rows.size,
        n=n,
        k=k,
        batch=tuple(axis.size for axis in axes),
        a=matrices("a"),
        b=matrices("b"),
        out=matrices("out"),
        bias=None if bias is None else matrices("bias"),
        residual=None if residual is None else matrices("residual"),
        activation=activation,
        batch_invariant=batch_invariant,
        tf32=a.dtype == torch.float32 and allows_tf32(),
    )


def allows_tf32() -> bool:
    # This getter reflects both of torch's APIs; `allow_tf32` raises once the new one is used.
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not _TF32_FORBIDDEN


def _fold_rows(rows: Axis, batch: tuple[Axis, ...]) -> tuple[Axis, list[Axis]]:
    """Moves into `rows` the batch axes that continue them. The last stride of each is `b`'s."""
    kept = []
    for axis in batch:
        if rows.size == 1 and axis.strides[-1] == 0:
            rows = axis
        elif axis.strides == tuple(rows.size * stride for stride in rows.strides):
            rows = Axis(rows.size * axis.size, rows.strides)
        else:
            kept.append(axis)
    return rows, kept
