"""The wgmma kernel that serves every product on Hopper, in tiles of a few fixed sizes."""

from pmpp.core.card import Card
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, packed
from pmpp.gemm.product import Product, starting_at
from pmpp.gemm.sm90.general.cost import cost
from pmpp.gemm.sm90.general.launch import steps
from pmpp.gemm.sm90.general.skew import in_row_classes, skewed, skewed_rows
from pmpp.gemm.sm90.general.tiling import Tiling, candidates


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """Skews or packs what TMA cannot address. Rows that skewing leaves over get a launch first."""
    rows = skewed_rows(product, card)
    head, first = packed(skewed(product._replace(m=rows), card), scratch, by_tma=True)
    if rows < product.m:
        rest = starting_at(product, 0, rows)._replace(m=product.m - rows, b=head.b)
        rest, packs = packed(rest, scratch, by_tma=True)
        first += packs + steps(rest, FAMILY.choose(rest, card), card, scratch)
    return in_row_classes(head), first


FAMILY: Family[Tiling] = Family(Tiling, candidates, cost, steps, arrange)
