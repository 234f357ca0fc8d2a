"""The first half of a gated MLP: `activation(a @ gate) * (a @ up)`, dense or grouped."""

from dataclasses import replace
from typing import Any

import torch

from pmpp.core.checks import common_device
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, contiguous_strides
from pmpp.gemm import select
from pmpp.ops.gated import rules
from pmpp.ops.grouped import groups
from pmpp.ops.grouped import op as grouped
from pmpp.ops.matmul import op as matmul
from pmpp.ops.matmul.activations import STEPWISE, activate, check_activation, with_separate_steps
from pmpp.problems import grouped as problem

NAME = "gated_matmul"


def check(
    a: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    offsets: torch.Tensor | None,
    *,
    activation: str | None,
) -> Result:
    device = common_device(NAME, a=a, gate=gate, up=up, offsets=offsets)
    groups.check_operands(NAME, a, offsets is not None, gate=gate, up=up)
    if not all(map(agree, gate.shape, up.shape)):
        raise ValueError(
            f"pmpp.{NAME}: gate has shape {tuple(gate.shape)} but up has shape {tuple(up.shape)}"
        )
    if offsets is not None:
        groups.check_offsets(NAME, offsets, gate.shape[0])
    check_activation(NAME, activation, a.dtype, is_grouped=offsets is not None)
    shape = (*a.shape[:-1], gate.shape[-1])
    return Result(shape, contiguous_strides(shape), a.dtype, device)


def _wide_product(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
    wide = torch.promote_types(a.dtype, torch.float32)
    if offsets is None:
        return a.to(wide) @ b.to(wide)
    return groups.by_group(
        NAME, a, offsets, b.shape[-1], wide, lambda rows, g: rows.to(wide) @ b[g].to(wide)
    )


def _formula_with_sums(
    a: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    offsets: torch.Tensor | None,
    *,
    activation: str | None,
) -> tuple[torch.Tensor, ...]:
    gates, ups = _wide_product(a, gate, offsets), _wide_product(a, up, offsets)
    factor = ups.to(a.dtype) if activation in STEPWISE else ups
    result = activate(gates, activation, a.dtype) * factor
    return tuple(each.to(a.dtype) for each in (result, gates, ups))


def describe(
    out: torch.Tensor,
    a: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    offsets: torch.Tensor | None,
    *,
    activation: str | None,
) -> problem.GroupedProblem:
    return problem.describe(out, a, gate, offsets, up=up, activation=activation)


def _in_steps(out: Any, a: torch.Tensor, *others: Any, activation: str) -> None:
    gates, ups = (torch.ops.pmpp.matmul(a, weight, backend="triton") for weight in others[:2])
    results = activate(gates, activation, a.dtype) * ups, gates, ups
    for target, result in zip(out if isinstance(out, tuple) else (out,), results, strict=False):
        target.copy_(result)


OP = Op(
    name=NAME,
    tensors="Tensor a, Tensor gate, Tensor up, Tensor? offsets=None",
    options='str? activation="silu"',
    check=check,
    formula=lambda *tensors, **options: _formula_with_sums(*tensors, **options)[0],
    describe=describe,
    cuda=select.plan_grouped,
    kernels="gemm",
    triton=lambda: with_separate_steps(grouped.triton(), _in_steps),
    rules=rules.RULES,
    prefers_triton=matmul.OP.prefers_triton,
)

#: For training: the same result, and both products as its derivative needs them.
WITH_SUMS = replace(
    OP,
    name="_gated_matmul_with_sums",
    results=3,
    check=lambda *tensors, **options: (check(*tensors, **options),) * 3,
    formula=_formula_with_sums,
    describe=lambda out, *tensors, **options: replace(
        describe(out[0], *tensors, **options), stores_aux=True
    ),
    rules=rules.RULES_WITH_SUMS,
)
