"""vadd: `a + alpha * b`, a drop-in for `torch.add` on tensors."""

import math

import torch

from pmpp.core.checks import common_device, require_dtype, require_tensors
from pmpp.core.op import Op, Result
from pmpp.core.sizes import holds
from pmpp.core.triton import Triton
from pmpp.ops.vadd import cuda
from pmpp.ops.vadd.elementwise import broadcast_shape, result_strides
from pmpp.ops.vadd.rules import RULES
from pmpp.ops.vadd.samples import samples
from pmpp.problems.vadd import DTYPES, describe
from pmpp.torch_private.tensors import shares_storage

# torch has no add for these. Their sums have the bits of the signed type's.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_ADDED = frozenset(DTYPES) - _SIGNED.keys()


def vadd(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    alpha: float = 1,
    backend: str = "auto",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `a + alpha * b`, with the bits, dtype and layout that `torch.add` gives.

    Args:
        a, b: Tensors of real or bool dtypes whose shapes broadcast, with any strides. One of them
            may be a 0-dim CPU tensor while the other is on a GPU.
        alpha: Scales `b`. An integer, unless the result is floating-point.
        backend: "cuda", "triton", "torch", or "auto" for the fastest on the tensors' device.
        out: Written and returned. It has the result's shape and a dtype that the result casts to,
            and may be `a` or `b`.
    """
    try:
        # Passing an option costs host time, so defaults are left to the schema.
        if type(alpha) is int and alpha == 1 and backend == "auto":
            if out is None:
                return torch.ops.pmpp.vadd.default(a, b)
            return torch.ops.pmpp.vadd.out(a, b, out=out)
        if out is None:
            return torch.ops.pmpp.vadd.default(a, b, alpha=alpha, backend=backend)
        return torch.ops.pmpp.vadd.out(a, b, alpha=alpha, backend=backend, out=out)
    except RuntimeError:
        require_tensors("vadd", a=a, b=b, out=out)
        raise


def _device(a: torch.Tensor, b: torch.Tensor) -> torch.device:
    for scalar, other in (b, a), (a, b):
        if scalar.dim() == 0 and scalar.device.type == "cpu":
            return other.device
    return common_device("vadd", a=a, b=b)


def _dtype(a: torch.Tensor, b: torch.Tensor) -> torch.dtype:
    require_dtype("vadd", "a", a.dtype, DTYPES)
    require_dtype("vadd", "b", b.dtype, DTYPES)
    try:
        return torch.result_type(a, b)
    except RuntimeError:
        raise TypeError(
            f"pmpp.vadd: torch has no common dtype for a ({a.dtype}) and b ({b.dtype})"
        ) from None


def _check_alpha(alpha: float, dtype: torch.dtype) -> None:
    if isinstance(alpha, complex):
        raise TypeError(f"pmpp.vadd: alpha must be real, got {alpha}")
    if isinstance(alpha, bool | torch.SymBool) and dtype != torch.bool:
        raise TypeError(f"pmpp.vadd: alpha={alpha} needs a bool result, but the result is {dtype}")
    if dtype.is_floating_point:
        is_narrowed = isinstance(alpha, float) and dtype != torch.float64
        if is_narrowed and torch.finfo(torch.float32).max < abs(alpha) < math.inf:
            raise ValueError(f"pmpp.vadd: alpha={alpha} overflows torch.float32")
    elif isinstance(alpha, float | torch.SymFloat):
        raise TypeError(f"pmpp.vadd: alpha must be an integer for a {dtype} result, got {alpha}")
    elif dtype != torch.bool:
        limits = torch.iinfo(dtype)
        # As in torch, a negative alpha wraps around in an unsigned dtype.
        if holds(alpha < (limits.min or -limits.max)) or holds(alpha > limits.max):
            raise ValueError(f"pmpp.vadd: alpha={alpha} does not fit the result's dtype, {dtype}")


def check(a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> Result:
    device, dtype = _device(a, b), _dtype(a, b)
    _check_alpha(alpha, dtype)
    shape = broadcast_shape(a, b)
    return Result(shape, result_strides(shape, a, b), dtype, device)


def formula(a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> torch.Tensor:
    dtype = torch.result_type(a, b)
    if dtype not in _SIGNED:
        return torch.add(a, b, alpha=alpha)
    signed, half = _SIGNED[dtype], 1 << (8 * dtype.itemsize - 1)
    a, b = a.to(dtype).view(signed), b.to(dtype).view(signed)
    return torch.add(a, b, alpha=(alpha + half) % (2 * half) - half).view(dtype)


def _write(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> bool:
    # How torch rounds a scaled term depends on the layout, and it takes fewer overlaps than we do.
    is_plain = alpha == 1 and a.dtype is b.dtype is out.dtype and a.dtype in _ADDED
    if not is_plain or any(x.stride() != out.stride() and shares_storage(x, out) for x in (a, b)):
        return False
    torch.add(a, b, out=out)
    return True


def _triton() -> Triton:
    from pmpp.triton_ops.vadd import launch, space

    return Triton(launch.prepare, space, samples)


OP = Op(
    name="vadd",
    tensors="Tensor a, Tensor b",
    options="Scalar alpha=1",
    check=check,
    formula=formula,
    describe=describe,
    cuda=lambda problem, card: cuda.plan(problem, card),
    kernels="vadd",
    triton=_triton,
    rules=RULES,
    write=_write,
    in_place=("a", "b"),
    casts_out=True,
    reads_negation=True,
)
