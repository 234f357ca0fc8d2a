"""What a family of matmul kernels tells the planner."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pmpp.core.card import Card
from pmpp.core.plan import Step
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import Product

Tiling = TypeVar("Tiling")


def _in_place(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    return product, []


@dataclass(frozen=True, eq=False)
class Family(Generic[Tiling]):
    """Kernels that share their host code. All families give a product the same bits."""

    #: The type of its tilings: each is a kernel, and a way to put that kernel to work.
    tiling: type[Tiling]
    #: Whether it takes a product, whose K is never 0. The first family that does is not compared
    #: with the others.
    accepts: Callable[[Product, Card], bool]
    #: The tilings that can compute an arranged product, and any other with the same `typical()`.
    candidates: Callable[[Product, Card], Iterable[Tiling]]
    #: A tiling's time, in a unit of the family's own. None if the fastest candidate comes first.
    cost: Callable[[Product, Tiling, Card], float] | None
    #: The launches for an arranged product, with any that add up its spans.
    steps: Callable[[Product, Tiling, Card, Scratch], list[Step]]
    #: The product as the kernels read it, and the steps before it, such as those that pack.
    arrange: Callable[[Product, Card, Scratch], tuple[Product, list[Step]]] = _in_place

    def choose(self, product: Product, card: Card) -> Tiling:
        return _cheapest(self, product.typical(), card)


@functools.lru_cache(maxsize=4096)
def _cheapest(family: Family[Any], product: Product, card: Card) -> Any:
    tilings, cost = family.candidates(product, card), family.cost
    if cost is None:
        return next(iter(tilings))
    return min(tilings, key=lambda tiling: cost(product, tiling, card))
