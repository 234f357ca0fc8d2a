"""grayscale: a weighted sum of each pixel's red, green and blue."""

from collections.abc import Sequence

import torch

from pmpp.core.checks import common_device, require_dtype, require_tensors
from pmpp.core.op import Op, Result
from pmpp.core.sizes import contiguous_strides
from pmpp.core.triton import Triton
from pmpp.ops.grayscale import cpu, cuda
from pmpp.ops.grayscale.rules import RULES
from pmpp.ops.grayscale.samples import samples
from pmpp.problems.grayscale import Luma, describe, luma_for

DTYPES = (torch.uint8, torch.uint16, torch.float16, torch.bfloat16, torch.float32, torch.float64)

#: The dtypes of colour image that each library converts.
_STANDARD_DTYPES = {
    "pillow": (torch.uint8,),
    "opencv": (torch.uint8, torch.uint16, torch.float32),
    "torchvision": DTYPES,
}
_CHANNEL_COUNTS = (3, 4, 1)


def grayscale(
    image: torch.Tensor,
    *,
    channel_dim: int = -1,
    keepdim: bool = False,
    bgr: bool = False,
    standard: str | None = None,
    weights: Sequence[float] | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Converts colour images to grey: `0.2989 R + 0.5870 G + 0.1140 B`.

    The sum is taken in fp32 (fp64 for an fp64 image). An integer result is rounded to nearest,
    ties to even, and saturates.

    Args:
        image: uint8, uint16, fp16, bf16, fp32 or fp64, with any batch dimensions and strides.
            It has three channels, four (the last is ignored) or one (copied, whatever the weights).
        channel_dim: The axis that holds the channels. It is never guessed.
        keepdim: Whether the result keeps that axis, with size one.
        bgr: Whether the channels are stored blue first.
        standard: "pillow", "opencv" or "torchvision", to get that library's result.
        weights: Three numbers to use in place of the default: red, green, blue, even with `bgr`.
        out_dtype: The result's dtype; by default the image's. Values are converted, never
            rescaled: to take uint8 to [0, 1], divide `weights` by 255.
        backend: "cuda", "triton", "torch" or "auto".
        out: A tensor of the result's shape and dtype to write and return.

    Returns:
        `out`, or a new contiguous tensor.
    """
    # The dispatcher parses each keyword that it is given, so defaults are left out.
    options: dict[str, object] = {}
    if channel_dim != -1:
        options["channel_dim"] = channel_dim
    if keepdim:
        options["keepdim"] = keepdim
    if bgr:
        options["bgr"] = bgr
    if standard is not None:
        options["standard"] = standard
    if weights is not None:
        options["weights"] = weights
    if out_dtype is not None:
        options["out_dtype"] = out_dtype
    if backend != "auto":
        options["backend"] = backend
    try:
        if out is None:
            return torch.ops.pmpp.grayscale.default(image, **options)
        return torch.ops.pmpp.grayscale.out(image, out=out, **options)
    except RuntimeError:
        require_tensors("grayscale", image=image, out=out)
        raise


def _check_channels(image: torch.Tensor, channel_dim: int) -> None:
    rank = image.dim()
    if rank == 0:
        raise ValueError("pmpp.grayscale: image needs an axis of channels, but has shape ()")
    if not -rank <= channel_dim < rank:
        raise IndexError(
            f"pmpp.grayscale: channel_dim={channel_dim} is out of range for an image of shape "
            f"{tuple(image.shape)}"
        )
    channels = image.shape[channel_dim]
    if any(channels == count for count in _CHANNEL_COUNTS):
        return
    message = (
        f"pmpp.grayscale: image must have 1, 3 or 4 channels, but channel_dim={channel_dim} reads "
        f"axis {channel_dim % rank} of shape {tuple(image.shape)}, which has {channels}"
    )
    # An axis of size one is more often a batch, so it is offered only when nothing else fits.
    fits = [axis for axis, size in enumerate(image.shape) if size == 3 or size == 4]
    fits = fits or [axis for axis, size in enumerate(image.shape) if size == 1]
    if fits:
        message += f"; did you mean {' or '.join(f'channel_dim={axis}' for axis in fits)}?"
    raise ValueError(message)


def _check_arithmetic(
    dtype: torch.dtype, standard: str | None, weights: Sequence[float] | None
) -> None:
    if standard is not None:
        if standard not in _STANDARD_DTYPES:
            names = ", ".join(map(repr, _STANDARD_DTYPES))
            raise ValueError(f"pmpp.grayscale: standard must be one of {names}, not {standard!r}")
        if weights is not None:
            raise ValueError(
                f"pmpp.grayscale: standard={standard!r} has its own weights, so it cannot be "
                f"combined with weights={tuple(weights)}"
            )
        argument = f"image with standard={standard!r}"
        require_dtype("grayscale", argument, dtype, _STANDARD_DTYPES[standard])
    elif weights is not None:
        largest = torch.finfo(torch.promote_types(dtype, torch.float32)).max
        if len(weights) != 3 or not all(abs(weight) <= largest for weight in weights):
            raise ValueError(
                "pmpp.grayscale: weights must be three finite numbers, for red, green and blue, "
                f"not {tuple(weights)}"
            )


def _check(
    image: torch.Tensor,
    *,
    channel_dim: int,
    keepdim: bool,
    bgr: bool,
    standard: str | None,
    weights: Sequence[float] | None,
    out_dtype: torch.dtype | None,
) -> Result:
    require_dtype("grayscale", "image", image.dtype, DTYPES)
    if out_dtype is not None:
        require_dtype("grayscale", "out_dtype", out_dtype, DTYPES)
    _check_channels(image, channel_dim)
    _check_arithmetic(image.dtype, standard, weights)

    shape = list(image.shape)
    if keepdim:
        shape[channel_dim] = 1
    else:
        del shape[channel_dim]
    device = common_device("grayscale", image=image)
    return Result(tuple(shape), contiguous_strides(shape), out_dtype or image.dtype, device)


def _weighted_sum(colours: Sequence[torch.Tensor], luma: Luma) -> torch.Tensor:
    grey = colours[0].to(luma.precision) * luma.weights[0]
    for colour, weight in zip(colours[1:], luma.weights[1:], strict=True):
        if colour.is_floating_point():
            # Contiguous, because torch's CPU loop for an expanded operand does not fuse.
            grey = torch.add(grey, colour.to(luma.precision).contiguous(), alpha=weight)
        else:
            # Whether `add` fuses its product depends on the processor and the compiler, and one
            # bit can move an integer level. In fp64 the product is exact, as it is in an fma.
            grey = (colour.double() * weight + grey).to(luma.precision)
    return grey if luma.floor_bias is None else (grey + luma.floor_bias).floor()


def _formula(
    image: torch.Tensor,
    *,
    channel_dim: int,
    keepdim: bool,
    bgr: bool,
    standard: str | None,
    weights: Sequence[float] | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    luma = luma_for(image.dtype, standard, weights)
    is_colour = image.shape[channel_dim] > 1
    if out_dtype in (None, torch.uint8) and cpu.serves(image, luma) and is_colour:
        return cpu.convert(image, luma, channel_dim, keepdim, bgr)
    colours = image.unbind(channel_dim)[:3]
    if len(colours) == 1:
        grey = colours[0].to(luma.precision, copy=True)
    else:
        grey = _weighted_sum(colours[::-1] if bgr else colours, luma)
    dtype = out_dtype or image.dtype
    if not dtype.is_floating_point:
        grey = grey.nan_to_num(0.0).clamp(0, torch.iinfo(dtype).max).round()
    elif dtype.itemsize == 2:  # As the kernels do; from fp64, `to` depends on torch's version.
        grey = grey.float()
    grey = grey.to(dtype)
    return grey.unsqueeze(channel_dim) if keepdim else grey


def _triton() -> Triton:
    from pmpp.triton_ops.grayscale import launch, space

    return Triton(launch.prepare, space, samples)


OP = Op(
    name="grayscale",
    tensors="Tensor image",
    options=(
        "int channel_dim=-1, bool keepdim=False, bool bgr=False, str? standard=None, "
        "float[]? weights=None, ScalarType? out_dtype=None"
    ),
    check=_check,
    formula=_formula,
    describe=describe,
    cuda=lambda problem, card: cuda.plan(problem, card),
    kernels="grayscale",
    triton=_triton,
    rules=RULES,
)
