"""Plans any grouped or gated product for the multistage kernel."""

import itertools
from dataclasses import replace

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div, size_class
from pmpp.core.plan import Plan, Step
from pmpp.gemm.grouped import product_of
from pmpp.gemm.packing import Copy, Scratch, is_transposed, pack, readable
from pmpp.gemm.product import MAX_EXTENT, View
from pmpp.gemm.sm80.multistage import Divides, launch
from pmpp.problems.grouped import GroupedProblem
from pmpp.problems.matmul import RADIX

#: The kernel adds chunks in a tree of two levels, so a longer sum would not have matmul's bits.
MAX_CHUNKS = RADIX**2


def plan(problem: GroupedProblem, card: Card, side: int | None = None) -> Plan:
    """`side` forces the tile."""
    divides = Divides.ROWS if problem.is_grouped else Divides.NOTHING
    # As in matmul, only Hopper uses TF32.
    problem = replace(problem, tf32=problem.uses_tf32 and card.arch == 90)
    rows = size_class(problem.m) // max(problem.groups, 1)
    return _plan(
        problem, divides, side or _side(problem, card, rows, problem.likely_row_tiles(128))
    )


def plan_over_k(problem: GroupedProblem, card: Card, side: int | None = None) -> Plan:
    """Tensor cores read TF32 only along K, so fp32 keeps its full accuracy."""
    rows = size_class(problem.m)
    side = side or _side(problem, card, rows, ceil_div(rows, 128) * problem.groups)
    return _plan(replace(problem, tf32=False), Divides.K, side)


def _side(problem: GroupedProblem, card: Card, rows: int, row_tiles: float) -> int:
    """The tile's side: 128 if such tiles fill the card and a group has over 64 `rows`, else 64."""
    is_able = (
        problem.a.dtype.itemsize == 2 and problem.k <= problem.chunk and not problem.stores_aux
    )
    tiles = row_tiles * ceil_div(size_class(problem.n), 128)
    return 128 if is_able and rows > 64 and tiles >= card.num_sms else 64


def _plan(problem: GroupedProblem, divides: Divides, side: int) -> Plan:
    longest = MAX_EXTENT if divides is Divides.K else MAX_CHUNKS * problem.chunk
    if problem.k > longest:
        raise Unsupported(
            f"K is {problem.k}, and with N = {problem.n} it sums at most {longest} terms"
        )
    steps: list[Step] = []
    scratch_bytes = 0
    # The kernel walks two batch dimensions, and only a dense gated product can have more.
    for index in itertools.product(*map(range, problem.batch[2:])):
        scratch = Scratch()
        steps += _steps(problem, index, divides, side, scratch)
        scratch_bytes = max(scratch_bytes, scratch.bytes)
    return Plan(steps, scratch_bytes)


def _steps(
    problem: GroupedProblem, index: tuple[int, ...], divides: Divides, side: int, scratch: Scratch
) -> list[Step]:
    product = product_of(problem, index)
    inner = product.batch[0]
    copies: list[Copy] = []

    def loaded(view: View, rows: int, is_weight: bool) -> tuple[View, bool]:
        """A group starts anywhere, so what the offsets divide cannot be the contiguous axis."""
        transposed, needed, wanted = divides is Divides.K, list[Copy](), product
        if is_weight and product.format == "bf16x3":  # The kernel loads fp32, and splits it.
            wanted = product._replace(tf32=True)
            transposed |= view.row == view.itemsize != view.column
        if product.k and inner and transposed:
            across = wanted._replace(k=rows)
            lines, needed = readable(view.transposed(), product.k, across, scratch, False, True)
            view = lines.transposed()
        elif product.k and inner:
            view, needed = readable(view, rows, wanted, scratch, False, not is_weight)
            transposed = is_transposed(view, product.k)
        copies.extend(needed)
        return view, transposed

    a, b = loaded(product.a, product.m, False), loaded(product.b, product.n, True)
    up = loaded(product.up, product.n, True) if product.up else b
    product = product._replace(a=a[0], b=b[0], up=product.up and up[0])
    return [*pack(copies), launch(product, side, (a[1], b[1], up[1]), product.k, 1, divides)]
