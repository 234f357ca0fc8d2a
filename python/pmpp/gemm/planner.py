"""Gives each product of a matmul to the first of some families of kernels that takes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pmpp.core.card import Card
from pmpp.core.plan import Plan, Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import Product, products
from pmpp.gemm.split_k import empty_sum
from pmpp.problems.matmul import MatmulProblem

Families = Sequence[Family[Any]]


def plan(
    families: Families,
    problem: MatmulProblem,
    card: Card,
    tiling: object = None,
    *,
    keep_sums: bool = False,
) -> Plan:
    """The launches for `problem`, with `tiling` in place of the planner's own choice if given.

    `keep_sums` is for the products that `activated` accepts.
    """
    steps: list[Step] = []
    scratch_bytes = 0
    for product in products(problem):
        # Each product is done before the next begins, so they use the same memory.
        scratch = Scratch()
        steps += _steps(families, replace(product, keeps_sums=keep_sums), card, tiling, scratch)
        scratch_bytes = max(scratch_bytes, scratch.bytes)
    return Plan(steps, scratch_bytes)


def family_for(
    families: Families, product: Product, card: Card, tiling: object = None
) -> Family[Any]:
    return next(
        each
        for each in families
        if (each.accepts(product, card) if tiling is None else each.tiling is type(tiling))
    )


def _steps(
    families: Families, product: Product, card: Card, tiling: object, scratch: Scratch
) -> list[Step]:
    if product.k == 0:
        return [empty_sum(product)]
    family = family_for(families, product, card, tiling)
    product, packs = family.arrange(product, card, scratch)
    return packs + family.steps(product, tiling or family.choose(product, card), card, scratch)
