"""A grouped or gated problem as the CUDA kernels take it."""

from pmpp.gemm.product import Product, product_at, view_at
from pmpp.problems.grouped import GroupedProblem


def product_of(problem: GroupedProblem, index: tuple[int, ...] = ()) -> Product:
    """The product over the first two batch dimensions, at `index` along the others."""
    place = (0, 1), dict(enumerate(index, start=2))
    return product_at(problem, *place)._replace(
        b=view_at(problem.b_name, problem.b, *place).transposed(),
        up=view_at("up", problem.up, *place).transposed() if problem.up else None,
        offsets_stride=None if problem.offsets_stride is None else 4 * problem.offsets_stride,
        stores_aux=problem.stores_aux,
    )
