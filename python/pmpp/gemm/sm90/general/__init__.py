"""The wgmma kernel that serves every product on Hopper, in tiles of a few fixed sizes."""

from pmpp.core.card import Card
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, packed
from pmpp.gemm.product import Product
from pmpp.gemm.sm90.general.cost import cost
from pmpp.gemm.sm90.general.launch import steps
from pmpp.gemm.sm90.general.skew import in_row_classes, skewed
from pmpp.gemm.sm90.general.tiling import Tiling, candidates


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """Skews or packs what TMA cannot address."""
    product, first = packed(skewed(product, card), scratch, by_tma=True)
    return in_row_classes(product), first


FAMILY: Family[Tiling] = Family(Tiling, candidates, cost, steps, arrange)
