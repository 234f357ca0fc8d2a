"""Gives a grouped or gated product to matmul's fitted kernel, where that takes it."""

from dataclasses import replace

from pmpp.core.card import Card
from pmpp.core.plan import Plan
from pmpp.gemm.grouped.product import product_of
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import MAX_EXTENT
from pmpp.gemm.sm90.swap_ab.choice import accepts, choose
from pmpp.gemm.sm90.swap_ab.launch import steps
from pmpp.gemm.sm90.swap_ab.work import Work
from pmpp.problems.grouped import GroupedProblem


def plan(problem: GroupedProblem, card: Card) -> Plan | None:
    if len(problem.batch) > 2 or problem.k == 0 or problem.groups == 0:
        return None
    work = work_of(problem)
    product = work.product
    if (
        not accepts(work, card)
        or max(product.n, product.tiles((8, 8)) // problem.groups) > MAX_EXTENT // 2
    ):
        return None
    scratch = Scratch()
    return Plan(steps(work, choose(work.typical(), card), card, scratch), scratch.bytes)


def work_of(problem: GroupedProblem) -> Work:
    product, up = product_of(problem)
    stride = None if problem.offsets_stride is None else 4 * problem.offsets_stride
    return Work(replace(product, keeps_sums=problem.keeps_sums), up, stride)
