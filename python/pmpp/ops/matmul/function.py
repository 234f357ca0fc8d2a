"""`pmpp.matmul`."""

import torch

from pmpp.core.checks import require_tensors


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = True,
    backend: str = "auto",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `activation(a @ b + bias) + residual`, computed in fp32 and rounded once.

    Args:
        a, b: fp16, bf16 or fp32 (on the CPU also fp64), with shapes as for `torch.matmul` and any
            strides. fp32 uses TF32 only where torch's own precision setting allows it.
        bias, residual: broadcast to the result's shape; of the operands' dtype or fp32.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"`, `"silu"` or None.
        out_dtype: the operands' dtype (the default) or fp32.
        batch_invariant: on the GPU back ends, keep each row's bits independent of the other rows
            and of their number. False allows splitting K, which is still the same on every run.
        backend: `"auto"`, `"cuda"`, `"triton"` or `"torch"`.
        out: written and returned. It may be `residual`, and may overlap no other input.
    """
    # Each keyword costs host time to parse, so the plain product passes none it does not need.
    plain = activation is None and out_dtype is None and batch_invariant is True
    try:
        if plain and backend == "auto":
            if out is not None:
                return torch.ops.pmpp.matmul.out(a, b, bias, residual, out=out)
            return torch.ops.pmpp.matmul.default(a, b, bias, residual)
        options = {
            "activation": activation,
            "out_dtype": out_dtype,
            "batch_invariant": batch_invariant,
            "backend": backend,
        }
        if out is None:
            return torch.ops.pmpp.matmul.default(a, b, bias, residual, **options)
        return torch.ops.pmpp.matmul.out(a, b, bias, residual, **options, out=out)
    except RuntimeError:
        require_tensors("matmul", a=a, b=b, bias=bias, residual=residual, out=out)
        raise
