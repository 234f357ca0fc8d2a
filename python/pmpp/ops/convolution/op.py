"""`_convolution`: `aten.convolution`, with one order of summation for each layer.

It runs below autograd, which keeps torch's derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pmpp.core.checks import common_device, require_dtype, require_shape
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, contiguous_strides, holds
from pmpp.core.triton import Triton
from pmpp.problems import convolution as problems
from pmpp.problems.convolution import ConvolutionProblem, per_axis, windows_of
from pmpp.torch_private.devices import convolution_precision
from pmpp.torch_private.overrides import memory_format_of

NAME = "_convolution"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

Tensor = torch.Tensor


def check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Result:
    def require(condition: bool, need: str) -> None:
        if not condition:
            raise ValueError(
                f"pmpp.{NAME}: x and weight have shapes {tuple(x.shape)} and "
                f"{tuple(weight.shape)}, with {stride=}, {padding=}, {dilation=}, {transposed=}, "
                f"{output_padding=} and {groups=}; {need}"
            )

    device, rank = common_device(NAME, x=x, weight=weight, bias=bias), x.dim() - 2
    require_dtype(NAME, "x", x.dtype, DTYPES)
    require_dtype(NAME, "weight", weight.dtype, [x.dtype])
    require(1 <= rank <= 3 and weight.dim() == x.dim(), "both must have 3, 4 or 5 axes")
    require(not holds(weight.numel() == 0), "weight must not be empty")
    for values, least in (stride, 1), (padding, 0), (dilation, 1), (output_padding, 0):
        fits = len(values) in (1, rank) and min(values) >= least
        require(fits, f"{values} must have a value of at least {least} for each axis")
    require(groups > 0 and weight.shape[0] % groups == 0, "groups must divide weight's first axis")
    channels = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = channels if transposed else channels[::-1]
    require(agree(x.shape[1], inputs), f"x must have {inputs} channels")
    if bias is not None:
        require_dtype(NAME, "bias", bias.dtype, [x.dtype])
        require_shape(NAME, "bias", bias, (outputs,))

    sizes, windows = [], windows_of(weight, stride, padding, dilation)
    for size, window, extra in zip(
        x.shape[2:], windows, per_axis(output_padding, rank), strict=True
    ):
        reach = window.dilation * (window.taps - 1) + 1 - 2 * window.padding
        if transposed:
            fits = extra < max(window.stride, window.dilation)
            require(fits, "output_padding must be less than the stride or the dilation")
            sizes.append((size - 1) * window.stride + reach + extra)
        else:
            sizes.append((size - reach) // window.stride + 1)
        require(not holds(size < 1) and not holds(sizes[-1] < 1), "x is too small")

    shape = (x.shape[0], outputs, *sizes)
    # torch makes a 1D input contiguous, and takes its weight for one of height 1.
    deciding = (x, weight) if rank > 1 else (weight.unsqueeze(2),)
    if all(memory_format_of(each) == torch.contiguous_format for each in deciding):
        return Result(shape, contiguous_strides(shape), x.dtype, device)
    image, *strides, channel = contiguous_strides((x.shape[0], *sizes, outputs))
    return Result(shape, (image, channel, *strides), x.dtype, device)


def formula(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    wide = x.float(), weight.float(), None if bias is None else bias.float()
    return torch.convolution(*wide, **options).to(x.dtype)


def describe(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> ConvolutionProblem:
    windows = windows_of(weight, options["stride"], options["padding"], options["dilation"])
    kind = options["transposed"], options["groups"], convolution_precision() == "tf32"
    return problems.describe(out, x, weight, bias, windows, *kind)


def _triton() -> Triton:
    from pmpp.triton_ops.convolution.launch import prepare

    return Triton(prepare)


OP = Op(
    name=NAME,
    tensors="Tensor x, Tensor weight, Tensor? bias=None",
    options="int[] stride=[1], int[] padding=[0], int[] dilation=[1], bool transposed=False, "
    "int[] output_padding=[0], int groups=1",
    check=check,
    formula=formula,
    describe=describe,
    triton=_triton,
)
