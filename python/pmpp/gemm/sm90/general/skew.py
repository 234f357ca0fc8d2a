"""Lets TMA read an unaligned `a` and write an unaligned `out` where they lie.

Every eighth row of such a matrix, at the most, begins equally far from a 16-byte boundary, and the
distance between those rows is a stride that TMA accepts. They form a *row class*, and each class
becomes one matrix of a batch. A matrix that is addressed in this way is called *skewed*.
"""

import math

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, round_up
from pmpp.gemm.product import MAX_EXTENT, Product, View
from pmpp.gemm.sm90.general.launch import Store, store_for

#: Each class fills whole tiles of this height. More padding than this costs what skewing saves.
TILE_ROWS, MAX_PADDING = 128, 1.07
#: Every tile along N shifts `a`'s rows again, at twice the cost if by an odd number of elements.
#: Past this N, one packing pass costs less.
MAX_COLUMNS = 6144
#: Stores that start on a sector leave none half written, but need twice the classes.
SECTOR_BYTES = 32
#: A longer K hides the staged stores anyway, and loses more by tiles that start early.
MAX_K = 2048


def skewed(product: Product, card: Card) -> Product:
    """`product` with `boundary` set on those of `a` and `out` that gain from it."""
    a, b, out = product.a, product.b, product.out
    if product.batch_size > 1 or a.itemsize != 2 or a.column != 2 or a.row == 0:
        return product
    # Shifting rows takes a large tile, and so a product that has work for most of the card.
    busy = product.tiles((TILE_ROWS, 192)) > card.num_sms // 2
    unaligned_a = not a.has_aligned_rows(product.k)
    odd = (a.row | a.misalignment) % 4 != 0
    gains = busy and product.n <= (MAX_COLUMNS // 2 if odd else MAX_COLUMNS)
    if gains and unaligned_a and _suits(product, a, VECTOR_BYTES):
        product = product._replace(a=a._replace(boundary=VECTOR_BYTES))

    # A tile can start at any column only if `b` is, or is packed to be, contiguous along K.
    b_is_k_major = not b.transposed().has_aligned_rows(product.n)
    staged = out.column == 2 and not product.residual and store_for(product) == Store.STAGED
    if busy and b_is_k_major and staged and product.k <= min(product.chunk, MAX_K):
        fitting = (size for size in (SECTOR_BYTES, VECTOR_BYTES) if _suits(product, out, size))
        product = product._replace(out=out._replace(boundary=next(fitting, 0)))
    return product


def in_row_classes(product: Product) -> Product:
    """The batch of classes for a `skewed` product whose other operands are readable."""
    count = max(_classes(view, view.boundary or 1) for view in (product.a, product.out))

    def split(view: View) -> View:
        return view._replace(row=count * view.row, inner=view.row)

    if count == 1:
        return product
    return product._replace(
        m=product.m // count,
        batch=(count, 1),
        row_classes=count,
        a=split(product.a),
        out=split(product.out),
        bias=product.bias and split(product.bias),
        residual=product.residual and split(product.residual),
    )


def _classes(view: View, boundary: int) -> int:
    return boundary // math.gcd(boundary, view.row)


def _suits(product: Product, view: View, boundary: int) -> bool:
    count = _classes(view, boundary)
    padded = count * round_up(product.m // count, TILE_ROWS)
    in_range = SECTOR_BYTES * view.row + max(product.n, product.k) < MAX_EXTENT
    return product.m % count == 0 and padded <= MAX_PADDING * product.m and in_range
