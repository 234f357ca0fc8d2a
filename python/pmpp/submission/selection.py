"""Chooses the kernels of a CUDA file, and cuts the two lists of them down to those.

A file holds the families that KernelBot's sizes reach, and those that serve any other size.
"""

import ast
from typing import Any

import torch

from pmpp.catalog import OPS
from pmpp.core.card import H100
from pmpp.csrc.variants import FAMILIES
from pmpp.gemm import select
from pmpp.gemm.product import products
from pmpp.submission import sources
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.sizes import SIZES, shapes_of

#: The families in the table of variants that serve all sizes, on all cards.
_GENERAL = {
    "vadd": ("vadd_dense", "vadd_rows"),
    "grayscale": ("grayscale_rows", "grayscale_strided"),
    "matmul": ("gemm_sm90_general", "gemm_sm80_multistage", "gemm_pack", "gemm_reduce"),
}


def expected(op: str) -> list[str]:
    """The variants that KernelBot's sizes take on an H100."""
    planner = OPS[op].cuda
    assert planner is not None
    steps = (step for problem in _problems(op) for step in planner(problem, H100).steps)
    return list(dict.fromkeys(step.kernel for step in steps))


def families(op: str) -> list[str]:
    """Keys of the table of variants."""
    names = set(expected(op))
    return [
        key
        for key, family in FAMILIES.items()
        if key in _GENERAL[op] or not names.isdisjoint(family.variants)
    ]


def lists(op: str) -> dict[str, str]:
    """By path, the texts that take the place of the library's own lists of kernels."""
    texts = {"csrc/variants.py": _table_of(families(op))}
    if op == "matmul":
        texts["gemm/select.py"] = _matmul_planner()
    return texts


def _problems(op: str) -> list[Any]:
    contract, problems = CONTRACTS[op], []
    for sizes in SIZES[op]:
        data = [torch.empty(s, dtype=contract.dtype, device="meta") for s in shapes_of(op, sizes)]
        problems.append(OPS[op].describe(*contract.arguments(data), **contract.options))
    return problems


def _table_of(keys: list[str]) -> str:
    """The source of the table of variants, less the entries of other families."""
    text = sources.read("csrc/variants.py")
    table: Any = next(
        node.value
        for node in ast.parse(text).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "FAMILIES"
    )
    lines = text.splitlines(keepends=True)
    kept, start = lines[: table.lineno], table.lineno
    for key, value in zip(table.keys, table.values, strict=True):
        if key and key.value in keys:
            kept += lines[start : value.end_lineno]
        start = value.end_lineno
    return "".join(kept + lines[start:])


def _matmul_planner() -> str:
    """The source of `select.plan` and what it needs, less the rules of other families."""
    used = {family for family, _ in select.RULES[-2:]}  # Those that take any product.
    for problem in _problems("matmul"):
        used.update(select.family_for(each, H100) for each in products(problem))
    module: Any = ast.parse(sources.read("gemm/select.py"))
    needed, kept = {"plan"}, []
    for node in reversed(module.body):  # Each name is defined before it is used.
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [each for each in node.names if each.name in needed]
            kept += [node] * bool(node.names)
        elif isinstance(node, ast.AnnAssign) or getattr(node, "name", None) in needed:
            if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Tuple):
                rows = zip(node.value.elts, select.RULES, strict=True)
                node.value.elts = [row for row, (family, _) in rows if family in used]
            kept.append(node)
            needed.update(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return "\n\n".join(map(ast.unparse, reversed(kept))) + "\n"
