"""A grouped or gated problem as the CUDA kernels take it."""

from pmpp.core.plan import Buffer
from pmpp.gemm.product import Product, View
from pmpp.problems.grouped import GroupedProblem
from pmpp.problems.matmul import Matrices


def product_of(problem: GroupedProblem, index: tuple[int, ...] = ()) -> tuple[Product, View | None]:
    """The product at `index` of the batch dimensions past the second, and any `up` for it."""
    inner, outer, *_ = (*problem.batch, 1, 1)
    product = Product(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        batch=(inner, outer),
        dtype=problem.a.dtype,
        a=_view("a", problem.a, index),
        b=_view(problem.b_name, problem.b, index).transposed(),
        out=_view("out", problem.out, index),
        chunk=problem.chunk,
        tf32=problem.tf32,
        bias=_view("bias", problem.bias, index) if problem.bias else None,
        activation=problem.activation,
    )
    return product, _view("up", problem.up, index).transposed() if problem.up else None


def _view(name: str, matrices: Matrices, index: tuple[int, ...]) -> View:
    size = matrices.dtype.itemsize
    inner, outer, *rest = (size * stride for stride in (*matrices.batch_strides, 0, 0))
    row, column = size * matrices.row_stride, size * matrices.column_stride
    whole = View(Buffer(name), size, row, column, inner, outer, matrices.misalignment)
    return whole.moved(sum(i * step for i, step in zip(index, rest, strict=False)))
