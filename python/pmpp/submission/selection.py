"""Chooses the kernels of a CUDA file, and cuts the two lists of them down to those.

A file holds the families that KernelBot's sizes reach, and those that serve any other size.
"""

import ast
from typing import Any

import torch

from pmpp.catalog import OPS
from pmpp.core.card import H100
from pmpp.csrc.variants import FAMILIES
from pmpp.gemm import select as matmul
from pmpp.gemm.product import products
from pmpp.gemm.sm80 import multistage as ampere
from pmpp.gemm.sm90 import general as hopper
from pmpp.submission import sources
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.sizes import SIZES, shapes_of

#: The families in the table of variants that serve all sizes, on all cards.
_GENERAL = {
    "vadd": ("vadd_dense", "vadd_rows"),
    "grayscale": ("grayscale_rows", "grayscale_strided"),
    "matmul": ("matmul_hopper", "matmul_ampere", "matmul_pack", "matmul_reduce"),
}

_MATMUL_PLANNER = '''\
"""The CUDA plan for a matmul, among the families of kernels that this file holds."""

from functools import partial

from pmpp.gemm import planner
{imports}

plan = partial(planner.plan, ({families}))
'''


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
    used = {hopper.FAMILY, ampere.FAMILY}
    for problem in _problems("matmul"):
        used.update(matmul.planner.family_for(matmul.FAMILIES, x, H100) for x in products(problem))
    # A family's module, or package, is the one that defines its tilings.
    paths = [each.tiling.__module__.split(".")[2:4] for each in matmul.FAMILIES if each in used]
    imports = "\n".join(f"from pmpp.gemm.{arch} import {module}" for arch, module in paths)
    listed = ", ".join(f"{module}.FAMILY" for _, module in paths)
    return _MATMUL_PLANNER.format(imports=imports, families=listed)
