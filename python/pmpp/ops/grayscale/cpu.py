"""grayscale from uint8 to uint8 in eager torch on the CPU: the formula's bits, in fewer passes."""

import functools

import torch

from pmpp.problems.grayscale import Recipe

#: For each thread. A block's three planes in fp32 stay in a core's L2.
_BLOCK_PIXELS = 1 << 16


def serves(image: torch.Tensor, recipe: Recipe) -> bool:
    """A traced image is left to the formula, since a compiler may not fuse where torch does."""
    return (
        type(image) is torch.Tensor
        and not torch.jit.is_tracing()
        and image.is_cpu
        and image.dtype == torch.uint8
        # No level then needs to saturate.
        and min(recipe.weights) >= 0
        and 255 * sum(recipe.weights) < 255.25
        and _add_fuses()
    )


def convert(
    image: torch.Tensor, recipe: Recipe, channel_dim: int, keepdim: bool, bgr: bool
) -> torch.Tensor:
    """The result for an image with three or four channels, as a new contiguous tensor."""
    planes = image.movedim(channel_dim, 0)
    channels, *shape = planes.shape
    if channels > 3:
        planes = planes[:3]
    out = planes.new_empty(shape)
    block = _BLOCK_PIXELS * torch.get_num_threads()
    if out.numel() <= block:
        out.copy_(_levels(planes, recipe, bgr))
    else:
        _fill(out, planes, recipe, bgr, block)
    return out.unsqueeze_(channel_dim) if keepdim else out


def _fill(out: torch.Tensor, planes: torch.Tensor, recipe: Recipe, bgr: bool, block: int) -> None:
    rows = block // (out.numel() // len(out))
    if rows == 0:
        for part, its_planes in zip(out.unbind(0), planes.unbind(1), strict=True):
            _fill(part, its_planes, recipe, bgr, block)
        return
    for part, its_planes in zip(out.split(rows), planes.split(rows, 1), strict=True):
        part.copy_(_levels(its_planes, recipe, bgr))


def _levels(planes: torch.Tensor, recipe: Recipe, bgr: bool) -> torch.Tensor:
    """In int32: torch takes floats to bytes several times faster by that way."""
    first, green, last = planes.to(torch.float32, memory_format=torch.contiguous_format).unbind(0)
    red, blue = (last, first) if bgr else (first, last)
    weights = recipe.weights
    # A bias comes only with sums that are exact, so it may go first, which saves a pass.
    bias = red.new_full((), recipe.floor_bias or 0.0)
    grey = torch.add(bias, red, alpha=weights[0], out=red)
    grey.add_(green, alpha=weights[1]).add_(blue, alpha=weights[2])
    if recipe.floor_bias is None:
        grey.round_()
    return grey.int()


@functools.cache
def _add_fuses() -> bool:
    """Whether `add` rounds once here, in its vector loop and in the one for what is left over."""
    factor = 1 + 2**-12  # Its square has a bit that fp32 lacks.
    values = torch.full((127,), factor, dtype=torch.float32, device="cpu")
    return bool(torch.full_like(values, -1).add_(values, alpha=factor).eq(factor**2 - 1).all())
