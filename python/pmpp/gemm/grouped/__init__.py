"""The CUDA plan for a grouped or gated product."""

from pmpp.core.card import Card
from pmpp.core.plan import Plan
from pmpp.gemm.grouped import multistage as ampere
from pmpp.gemm.grouped import swap_ab as fitted
from pmpp.problems.grouped import GroupedProblem


def plan(problem: GroupedProblem, card: Card) -> Plan:
    return fitted.plan(problem, card) or ampere.plan(problem, card)
