"""grayscale from uint8 to uint8 in eager torch on the CPU: the formula's bits, in fewer passes."""

import functools

import torch

from pmpp.problems.grayscale import Luma

#: Pixels in a block, for each thread. Its three fp32 planes then stay in a core's L2.
_BLOCK_PIXELS = 1 << 16


def serves(image: torch.Tensor, luma: Luma) -> bool:
    """Whether `convert` applies. A traced image takes the formula, since a compiler may not use an
    FMA where eager torch does.
    """
    return (
        type(image) is torch.Tensor
        and not torch.jit.is_tracing()
        and image.is_cpu
        and image.dtype == torch.uint8
        # With such weights no level needs to saturate.
        and min(luma.weights) >= 0
        and 255 * sum(luma.weights) < 255.25
        and _add_fuses()
    )


def convert(
    image: torch.Tensor, luma: Luma, channel_dim: int, keepdim: bool, bgr: bool
) -> torch.Tensor:
    """The result for an image with three or four channels, as a new contiguous tensor."""
    planes = image.movedim(channel_dim, 0)
    channels, *shape = planes.shape
    if channels > 3:
        planes = planes[:3]
    out = planes.new_empty(shape)
    block = _BLOCK_PIXELS * torch.get_num_threads()
    if out.numel() <= block:
        out.copy_(_levels(planes, luma, bgr))
    else:
        _fill(out, planes, luma, bgr, block)
    return out.unsqueeze_(channel_dim) if keepdim else out


def _fill(out: torch.Tensor, planes: torch.Tensor, luma: Luma, bgr: bool, block: int) -> None:
    rows = block // (out.numel() // len(out))
    if rows == 0:
        for part, its_planes in zip(out.unbind(0), planes.unbind(1), strict=True):
            _fill(part, its_planes, luma, bgr, block)
        return
    for part, its_planes in zip(out.split(rows), planes.split(rows, 1), strict=True):
        part.copy_(_levels(its_planes, luma, bgr))


def _levels(planes: torch.Tensor, luma: Luma, bgr: bool) -> torch.Tensor:
    """The levels as int32, since torch casts floats to bytes several times faster through it."""
    first, green, last = planes.to(torch.float32, memory_format=torch.contiguous_format).unbind(0)
    red, blue = (last, first) if bgr else (first, last)
    weights = luma.weights
    # A bias comes only with sums that are exact, so it may go first, which saves a pass.
    bias = red.new_full((), luma.floor_bias or 0.0)
    grey = torch.add(bias, red, alpha=weights[0], out=red)
    grey.add_(green, alpha=weights[1]).add_(blue, alpha=weights[2])
    if luma.floor_bias is None:
        grey.round_()
    return grey.int()


@functools.cache
def _add_fuses() -> bool:
    """Whether `add` uses an FMA on this CPU, in its vectorised loop and in its remainder loop."""
    factor = 1 + 2**-12  # Its square has a bit that fp32 lacks.
    values = torch.full((127,), factor, dtype=torch.float32, device="cpu")
    return bool(torch.full_like(values, -1).add_(values, alpha=factor).eq(factor**2 - 1).all())
