"""Sums K in spans: each has blocks of its own, and a reduce step adds up their fp32 results."""

from collections.abc import Callable
from dataclasses import replace

from pmpp.core.geometry import ceil_div, round_up
from pmpp.core.plan import Buffer, Step
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import ACTIVATIONS, RUN, Product, View
from pmpp.problems.matmul import RADIX

#: A shorter span spends more on partial sums than it gains in blocks.
MIN_SPAN = 512
#: The reduce kernel gives a sum to one block, and each thread a group of `RADIX` of its parts. A
#: block takes longer over more groups than these than a second launch does.
MOST_GROUPS = 128


def most_splits(product: Product) -> int:
    """Into how many spans a family may cut K of its own accord. Their sums fit in the operands."""
    if product.batch_invariant:
        return 1
    return max(min(product.k // MIN_SPAN, product.operand_bytes // product.part_bytes), 1)


def span_of(product: Product, splits: int = 1, unit: int = 64) -> int:
    """The terms in a span: a chunk, or fewer for `splits`, and then a multiple of `unit`."""
    if product.batch_invariant or splits == 1:
        return product.chunk
    return min(product.chunk, round_up(ceil_div(product.k, splits), unit))


def partial(product: Product, count: int, scratch: Scratch) -> Product:
    """The product whose `out` is the fp32 sums of `count` spans, in aligned rows of scratch.

    Its outer batch index is `outer * count + span`. The operands still step by `outer` alone.
    """
    inner, outer = product.batch
    row = 4 * round_up(product.n, RUN)
    matrix = product.m * row
    parts = View(scratch.take(outer * count * inner * matrix), 4, row, 4, matrix, inner * matrix)
    return replace(
        product,
        batch=(inner, outer * count),
        out=parts,
        bias=None,
        residual=None,
        activation=None,
        keeps_sums=False,
    )


def in_spans(
    product: Product, span: int, scratch: Scratch, launch: Callable[[Product, int], Step]
) -> list[Step]:
    """The steps for a kernel that sums `span` terms at a time.

    `launch(product, count)` gets `product` and 1, or its `partial` and the number of spans.
    """
    count = ceil_div(product.k, span)
    if count == 1:
        return [launch(product, 1)]
    sums = partial(product, count, scratch)
    return [launch(sums, count), *reduce(product, sums.out, count, scratch)]


def reduce(product: Product, parts: View, count: int, scratch: Scratch) -> list[Step]:
    """The steps that add up the `count` sums of a `partial`, and finish `product`."""
    if count <= RADIX * MOST_GROUPS:
        return [_reduce(product, parts, count, count)]
    subtrees = ceil_div(count, RADIX**2)
    fewer = partial(product, subtrees, scratch)
    return [_reduce(fewer, parts, count, RADIX**2), *reduce(product, fewer.out, subtrees, scratch)]


def empty_sum(product: Product) -> Step:
    return _reduce(product, product.out, 0, 1)


def _reduce(product: Product, parts: View, count: int, subtree: int) -> Step:
    """Each matrix of `out` gets the sum of `subtree` of the `count` parts."""
    groups = 1
    while groups * RADIX < subtree:
        groups *= 2
    buffers = [parts.buffer, *product.epilogue_buffers()]
    settings = {
        **product.epilogue_settings(),
        "batch": product.batch,
        "parts": parts.strided(product.n),
        "count": count,
        "subtree": subtree,
        "groups": groups,
        "second": 0,
    }
    if product.keeps_sums:
        settings.update(activation=0, second=ACTIVATIONS.index(product.activation))
        buffers.append(Buffer("second", product.out.buffer.offset))
    return Step(f"matmul_reduce_{str(product.dtype).removeprefix('torch.')}", buffers, settings)
