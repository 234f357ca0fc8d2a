"""The family of wgmma kernels that serves every product on sm_90."""

from dataclasses import replace

from pmpp.core.card import Card
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, packed
from pmpp.gemm.product import Product, starting_at
from pmpp.gemm.sm90.general.cost import candidates, nanoseconds
from pmpp.gemm.sm90.general.launch import steps
from pmpp.gemm.sm90.general.skew import in_classes, skewed, skewed_rows
from pmpp.gemm.sm90.general.tiling import Tiling


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """Rows that are left over from skewing are done among the first steps."""
    rows = skewed_rows(product, card)
    head, first = packed(skewed(replace(product, m=rows), card), scratch, by_tma=True)
    if rows < product.m:
        rest = replace(starting_at(product, 0, rows), m=product.m - rows, b=head.b)
        rest, packs = packed(rest, scratch, by_tma=True)
        first += packs + steps(rest, FAMILY.choose(rest, card), card, scratch)
    return in_classes(head), first


FAMILY: Family[Tiling] = Family(
    Tiling, lambda product, card: card.arch == 90, candidates, nanoseconds, steps, arrange
)
