"""Split-K: each slice of K has CTAs of its own, and a reduce step adds up their fp32 partials."""

from collections.abc import Callable

from pmpp.core.geometry import ceil_div, round_up
from pmpp.core.plan import Buffer, Step
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import ACTIVATIONS, K_BLOCK, PARTIALS_VECTOR, Product, View
from pmpp.problems.matmul import RADIX

#: A shorter slice spends more on its partials than it gains in CTAs.
MIN_SLICE = 512
#: The reduce kernel gives each result to one CTA, and each thread `RADIX` of its partials. With
#: more such groups than these, a second launch is faster than one CTA.
MAX_GROUPS = 128


def max_splits(product: Product) -> int:
    """The most slices that a family may choose. Their partials are no larger than the operands."""
    if product.batch_invariant:
        return 1
    return max(min(product.k // MIN_SLICE, product.operand_bytes // product.partials_bytes), 1)


def slice_length(product: Product, splits: int = 1, unit: int = K_BLOCK) -> int:
    """The terms in a slice: a chunk, or fewer for `splits`, and then a multiple of `unit`."""
    if product.batch_invariant or splits == 1:
        return product.chunk
    return min(product.chunk, round_up(ceil_div(product.k, splits), unit))


def in_slices(
    product: Product, slice_k: int, scratch: Scratch, launch: Callable[[Product, int], Step]
) -> list[Step]:
    """The steps for a kernel whose tiles sum `slice_k` terms each.

    `launch` gets the number of slices, with `product` if that is 1 and else with its `partials`.
    """
    slices = ceil_div(product.k, slice_k)
    if slices == 1:
        return [launch(product, 1)]
    first = partials(product, slices, scratch)
    return [launch(first, slices), *_reduce(product, first.out, slices, scratch)]


def partials(product: Product, slices: int, scratch: Scratch) -> Product:
    """The product whose `out` is the fp32 partials of `slices` slices, in aligned rows of scratch.

    Its outer batch index is `outer * slices + slice`. The operands still step by `outer` alone.
    """
    inner, outer = product.batch
    row = 4 * round_up(product.n, PARTIALS_VECTOR)
    matrix = product.m * row
    out = View(scratch.take(outer * slices * inner * matrix), 4, row, 4, matrix, inner * matrix)
    return product._replace(
        batch=(inner, outer * slices),
        out=out,
        bias=None,
        residual=None,
        activation=None,
        stores_aux=False,
    )


def epilogue_only(product: Product) -> Step:
    """The step for K = 0, which is a reduction of no partials."""
    return _reduce_step(product, product.out, 0, 1)


def _reduce(product: Product, source: View, count: int, scratch: Scratch) -> list[Step]:
    """The steps that add up `count` partials, and apply `product`'s epilogue."""
    if count <= RADIX * MAX_GROUPS:
        return [_reduce_step(product, source, count, count)]
    subtrees = ceil_div(count, RADIX**2)
    fewer = partials(product, subtrees, scratch)
    first = _reduce_step(fewer, source, count, RADIX**2)
    return [first, *_reduce(product, fewer.out, subtrees, scratch)]


def _reduce_step(product: Product, source: View, count: int, subtree: int) -> Step:
    """Each matrix of `out` gets the sum of `subtree` of the `count` partials."""
    buffers = [source.buffer, *product.epilogue_buffers()]
    settings = {
        **product.epilogue_settings(),
        "batch": product.batch,
        "partials": source.tensor_ref(product.n),
        "count": count,
        "subtree": subtree,
        "groups": 1 << (ceil_div(subtree, RADIX) - 1).bit_length(),
        "second": 0,
    }
    if product.stores_aux:
        settings.update(activation=0, second=ACTIVATIONS.index(product.activation))
        buffers.append(Buffer("second", product.out.buffer.offset))
    return Step(f"gemm_reduce_{str(product.dtype).removeprefix('torch.')}", buffers, settings)
