"""`_causal_convolution`: the short depthwise filter before a recurrent layer, and its SiLU.

`x` is (B, C, T) and `weight` is (C, taps). The result has the tokens from `first` on, and its
channels are adjacent in memory. A token sees only those with its own number in `sequences` (B, T).
"""

import torch
from torch.nn import functional

from pmpp.core.checks import common_device, require_dtype, require_shape
from pmpp.core.formula_rules import FORMULA_RULES
from pmpp.core.op import Op, Result
from pmpp.core.sizes import contiguous_strides
from pmpp.core.triton import Triton
from pmpp.ops.recurrence.cuda import DTYPES

NAME = "_causal_convolution"

Tensor = torch.Tensor


def check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sequences: Tensor | None,
    *,
    first: int,
    silu: bool,
) -> Result:
    device = common_device(NAME, x=x, weight=weight, bias=bias, sequences=sequences)
    if x.dim() != 3 or weight.dim() != 2 or not 0 <= first <= x.shape[2]:
        raise ValueError(
            f"pmpp.{NAME}: x and weight have shapes {tuple(x.shape)} and {tuple(weight.shape)}, "
            f"and first is {first}; they must be (B, C, T) and (C, taps), and from 0 to T"
        )
    batch, channels, tokens = x.shape
    for name, tensor, shape, dtypes in (
        ("x", x, x.shape, DTYPES),
        ("weight", weight, (channels, weight.shape[1]), DTYPES),
        ("bias", bias, (channels,), DTYPES),
        ("sequences", sequences, (batch, tokens), [torch.int64]),
    ):
        if tensor is not None:
            require_dtype(NAME, name, tensor.dtype, dtypes)
            require_shape(NAME, name, tensor, shape)
    image, token, channel = contiguous_strides((batch, tokens - first, channels))
    return Result((batch, channels, tokens - first), (image, channel, token), x.dtype, device)


def formula(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sequences: Tensor | None,
    *,
    first: int,
    silu: bool,
) -> Tensor:
    taps, tokens = weight.shape[1], x.shape[2]
    padded, total = functional.pad(x.mT, (0, 0, taps, 0)), x.new_zeros((), dtype=torch.float32)
    for tap in range(taps):
        terms = padded[:, tap + 1 : tap + 1 + tokens]
        if sequences is not None:
            source = functional.pad(sequences, (taps - 1 - tap, 0))[:, :tokens]
            terms = terms.masked_fill((source != sequences).unsqueeze(2), 0)
        total = total + terms * weight[:, tap].float()
    total = (total if bias is None else total + bias).expand(x.mT.shape)[:, first:]
    return (functional.silu(total) if silu else total).to(x.dtype).mT


def describe(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, sequences: Tensor | None, **_: int
) -> tuple[object, ...]:
    others = (
        (0,) if bias is None else bias.stride(),
        (0, 0) if sequences is None else sequences.stride(),
    )
    return tuple(x.shape), weight.shape[1], x.stride(), (*weight.stride(), *sum(others, ()))


def _triton() -> Triton:
    from pmpp.triton_ops.recurrence.causal_convolution import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor x, Tensor weight, Tensor? bias=None, Tensor? sequences=None",
    options="int first=0, bool silu=False",
    check=check,
    formula=formula,
    describe=describe,
    triton=_triton,
    rules=FORMULA_RULES,
)
