"""Matrix product with a fused epilogue: `activation(a @ b + bias) + residual`."""

from collections.abc import Sequence
from typing import Any

import torch

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, broadcast, contiguous_strides, is_one
from pmpp.core.triton import Triton
from pmpp.gemm import select
from pmpp.ops.matmul.activations import activate, check_activation, with_separate_steps
from pmpp.ops.matmul.rules import RULES
from pmpp.ops.matmul.samples import samples
from pmpp.problems.matmul import describe

GPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
CPU_DTYPES = (*GPU_DTYPES, torch.float64)


def _product_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    """The shape of `torch.matmul(a, b)`."""

    def refusal(reason: str) -> ValueError:
        shapes = f"a of shape {tuple(a.shape)} by b of shape {tuple(b.shape)}"
        return ValueError(f"pmpp.matmul: cannot multiply {shapes}: {reason}")

    if a.dim() == 0 or b.dim() == 0:
        raise refusal("both need at least one dimension")
    inner = b.shape[-2] if b.dim() > 1 else b.shape[0]
    if not agree(a.shape[-1], inner):
        raise refusal(f"the inner sizes {a.shape[-1]} and {inner} differ")

    rank = max(a.dim(), b.dim())
    batches = ((1,) * (rank - max(x.dim(), 2)) + tuple(x.shape[:-2]) for x in (a, b))
    batch = []
    for left, right in zip(*batches, strict=True):
        if (size := broadcast(left, right)) is None:
            raise refusal(f"the batch sizes {left} and {right} do not broadcast")
        batch.append(size)
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return (*batch, *a.shape[-2:-1], *columns)


def _check_addend(
    argument: str, addend: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]
) -> None:
    require_dtype("matmul", argument, addend.dtype, _same_or_fp32(dtype))
    pairs = zip(reversed(addend.shape), reversed(shape), strict=False)
    if addend.dim() > len(shape) or not all(is_one(n) or agree(n, full) for n, full in pairs):
        raise ValueError(
            f"pmpp.matmul: {argument} of shape {tuple(addend.shape)} does not broadcast to "
            f"the result's shape {tuple(shape)}"
        )


def _same_or_fp32(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (dtype,) if dtype == torch.float32 else (dtype, torch.float32)


def check(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    *,
    activation: str | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
) -> Result:
    addends = {name: x for name, x in (("bias", bias), ("residual", residual)) if x is not None}
    device = common_device("matmul", a=a, b=b, **addends)
    require_dtype("matmul", "a", a.dtype, GPU_DTYPES if device.type == "cuda" else CPU_DTYPES)
    if b.dtype != a.dtype:
        raise TypeError(f"pmpp.matmul: a has dtype {a.dtype} but b has dtype {b.dtype}")
    if out_dtype is not None:
        require_dtype("matmul", "out_dtype", out_dtype, _same_or_fp32(a.dtype))
    check_activation("matmul", activation, a.dtype)
    shape = _product_shape(a, b)
    for argument, addend in addends.items():
        _check_addend(argument, addend, a.dtype, shape)
    return Result(shape, contiguous_strides(shape), out_dtype or a.dtype, device)


def formula(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    *,
    activation: str | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
) -> torch.Tensor:
    dtype = out_dtype or a.dtype
    if bias is None and residual is None and activation is None and dtype == a.dtype:
        return torch.matmul(a, b)  # Needs no widened copies. torch's precision settings apply.
    wide = torch.promote_types(a.dtype, torch.float32)
    result = torch.matmul(a.to(wide), b.to(wide))
    if bias is not None:
        result = result + bias.to(wide)
    result = activate(result, activation, a.dtype)
    if residual is not None:
        result = result + residual.to(wide)
    return result.to(dtype)


def _in_steps(out: torch.Tensor, *tensors: Any, **options: Any) -> None:
    *operands, residual = tensors
    sums = torch.ops.pmpp.matmul(
        *operands, batch_invariant=options["batch_invariant"], backend="triton"
    )
    result = activate(sums, options["activation"], sums.dtype)
    out.copy_(result if residual is None else result.float() + residual)


def _triton() -> Triton:
    from pmpp.triton_ops.matmul import prepare, space

    return with_separate_steps(Triton(prepare, space, samples), _in_steps)


OP = Op(
    name="matmul",
    tensors="Tensor a, Tensor b, Tensor? bias=None, Tensor? residual=None",
    options="str? activation=None, ScalarType? out_dtype=None, bool batch_invariant=True",
    check=check,
    formula=formula,
    describe=describe,
    cuda=select.plan,
    kernels="gemm",
    triton=_triton,
    rules=RULES,
    in_place=("residual",),
    prefers_triton=lambda card: card.arch != 90,  # The CUDA kernels are tuned for Hopper.
)
