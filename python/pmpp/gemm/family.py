"""What a family of GEMM kernels tells the planner. All families give a product the same bits."""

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
    """The variants of one kernel template, with the host code that they share."""

    #: The type of its tilings. Each names a variant, and how that is launched.
    tiling: type[Tiling]
    #: The tilings that can compute an arranged product, and any other of its size class.
    candidates: Callable[[Product, Card], Iterable[Tiling]]
    #: A tiling's time, in a unit of the family's own. None if the fastest candidate comes first.
    cost: Callable[[Product, Tiling, Card], float] | None
    #: The launches for an arranged product, whose K is never 0, with any split-K reduction.
    steps: Callable[[Product, Tiling, Card, Scratch], list[Step]]
    #: The product as the kernel reads it, and the steps that make it so, such as packing.
    arrange: Callable[[Product, Card, Scratch], tuple[Product, list[Step]]] = _in_place

    def plan(
        self, product: Product, card: Card, scratch: Scratch, tiling: Tiling | None = None
    ) -> list[Step]:
        """All the steps for `product`, with the fastest tiling unless one is given."""
        product, first = self.arrange(product, card, scratch)
        return first + self.steps(product, tiling or self.choose(product, card), card, scratch)

    def choose(self, product: Product, card: Card) -> Tiling:
        return _fastest(self, product.representative(), card)


def overlapped(power: int, *times: Any) -> Any:
    """The time of things that run at once: the longest, and more the closer the others come."""
    return sum(time**power for time in times) ** (1 / power)


@functools.lru_cache(maxsize=4096)
def _fastest(family: Family[Any], product: Product, card: Card) -> Any:
    tilings, cost = family.candidates(product, card), family.cost
    if cost is None:
        return next(iter(tilings))
    return min(tilings, key=lambda tiling: cost(product, tiling, card))
