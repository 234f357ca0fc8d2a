"""Groups of rows, each times its own matrix: the experts of a mixture-of-experts layer."""

import torch

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, contiguous_strides
from pmpp.core.triton import Triton
from pmpp.gemm import select
from pmpp.ops.grouped import groups
from pmpp.ops.grouped.rules import RULES
from pmpp.ops.matmul import op as matmul
from pmpp.ops.matmul.activations import check_activation
from pmpp.problems.grouped import describe

NAME = "grouped_matmul"


def check(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Result:
    device = common_device(NAME, a=a, b=b, offsets=offsets, bias=bias)
    groups.check_operands(NAME, a, True, b=b)
    count, _, columns = b.shape
    groups.check_offsets(NAME, offsets, count)
    same_or_fp32 = dict.fromkeys((a.dtype, torch.float32))
    if bias is not None:
        require_dtype(NAME, "bias", bias.dtype, same_or_fp32)
        if bias.dim() != 2 or not all(map(agree, bias.shape, (count, columns))):
            raise ValueError(
                f"pmpp.{NAME}: bias has shape {tuple(bias.shape)}; for b of shape "
                f"{tuple(b.shape)} it must be {(count, columns)}"
            )
    if out_dtype is not None:
        require_dtype(NAME, "out_dtype", out_dtype, same_or_fp32)
    check_activation(NAME, activation, a.dtype, is_grouped=True)
    shape = (a.shape[0], columns)
    return Result(shape, contiguous_strides(shape), out_dtype or a.dtype, device)


def formula(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    def product(rows: torch.Tensor, group: int) -> torch.Tensor:
        return matmul.formula(
            rows,
            b[group],
            None if bias is None else bias[group],
            None,
            activation=activation,
            out_dtype=out_dtype,
            batch_invariant=True,
        )

    return groups.by_group(NAME, a, offsets, b.shape[-1], out_dtype or a.dtype, product)


def triton() -> Triton:
    from pmpp.triton_ops.grouped.launch import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor a, Tensor b, Tensor offsets, Tensor? bias=None",
    options="str? activation=None, ScalarType? out_dtype=None",
    check=check,
    formula=formula,
    describe=describe,
    cuda=select.plan_grouped,
    kernels="gemm",
    triton=triton,
    rules=RULES,
    prefers_triton=matmul.OP.prefers_triton,  # "auto" then gives a row the bits of matmul's.
)
