"""Matrix product with a fused epilogue: `activation(a @ b + bias) + residual`."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from pmpp.ops.checks import common_device, require_dtype
from pmpp.ops.sizes import agree, broadcast, contiguous_strides, is_one
from pmpp.ops.spec import Op, Result
from pmpp.problems.matmul import describe

GPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
CPU_DTYPES = (*GPU_DTYPES, torch.float64)

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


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


def check_activation(name: str, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(
            f"pmpp.{name}: activation must be None or one of {', '.join(map(repr, ACTIVATIONS))}, "
            f"not {activation!r}"
        )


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
    check_activation("matmul", activation)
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
    if a.is_cuda and bias is None and residual is None and activation is None and dtype == a.dtype:
        return torch.matmul(a, b)  # Sums in fp32 and rounds once, with no widened copies.
    wide = torch.promote_types(a.dtype, torch.float32)
    result = torch.matmul(a.to(wide), b.to(wide))
    if bias is not None:
        result = result + bias.to(wide)
    if activation is not None:
        result = ACTIVATIONS[activation](result)
    if residual is not None:
        result = result + residual.to(wide)
    return result.to(dtype)


OP = Op(
    name="matmul",
    tensors="Tensor a, Tensor b, Tensor? bias=None, Tensor? residual=None",
    options="str? activation=None, ScalarType? out_dtype=None, bool batch_invariant=True",
    check=check,
    formula=formula,
    describe=describe,
    in_place=("residual",),
    prefers_triton=lambda card: card.arch != 90,  # The CUDA kernels are tuned for Hopper.
)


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
    if plain and backend == "auto":
        if out is None:
            return torch.ops.pmpp.matmul.default(a, b, bias, residual)
        return torch.ops.pmpp.matmul.out(a, b, bias, residual, out=out)
    options = {
        "activation": activation,
        "out_dtype": out_dtype,
        "batch_invariant": batch_invariant,
        "backend": backend,
    }
    if out is None:
        return torch.ops.pmpp.matmul.default(a, b, bias, residual, **options)
    return torch.ops.pmpp.matmul.out(a, b, bias, residual, **options, out=out)
