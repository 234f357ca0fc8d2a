"""The private op behind attention that a model writes out as products. It runs below autograd."""

import torch

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, contiguous_strides
from pmpp.core.triton import Triton

NAME = "_anchored_bmm"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check(a: torch.Tensor, b: torch.Tensor, *, widen: bool) -> Result:
    device = common_device(NAME, a=a, b=b)
    require_dtype(NAME, "a", a.dtype, DTYPES)
    require_dtype(NAME, "b", b.dtype, [a.dtype])
    if not (a.dim() == b.dim() == 3 and all(map(agree, a.shape[::2], b.shape[:2]))):
        raise ValueError(
            f"pmpp.{NAME}: a and b have shapes {tuple(a.shape)} and {tuple(b.shape)}; "
            "they must be (B, M, K) and (B, K, N)"
        )
    shape = (*a.shape[:2], b.shape[2])
    return Result(shape, contiguous_strides(shape), torch.float32 if widen else a.dtype, device)


def formula(a: torch.Tensor, b: torch.Tensor, *, widen: bool) -> torch.Tensor:
    result = torch.bmm(a.float(), b.float())
    return result if widen else result.to(a.dtype)


def _triton() -> Triton:
    from pmpp.triton_ops.padding_invariant_bmm.kernel import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor a, Tensor b",
    options="bool widen=False",  # It asks for the result in fp32.
    check=check,
    formula=formula,
    describe=lambda out, a, b, widen: (a.dtype, *out.shape, a.shape[2], *a.stride(), *b.stride()),
    triton=_triton,
)
