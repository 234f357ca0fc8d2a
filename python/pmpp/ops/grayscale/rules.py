"""grayscale's derivatives, batching and sharding."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Result
from pmpp.core.rules import Rules, Shapes, Sharding, Tensors
from pmpp.problems.grayscale import luma_for


def _save(ctx: Any, call: Call, result: torch.Tensor) -> None:
    image = dict(call.present())["image"]
    ctx.options, ctx.dtype = call.options, image.dtype
    ctx.channels = image.shape[call.options["channel_dim"]]


def _backward(ctx: Any, grad: torch.Tensor) -> Tensors:
    options, axis = ctx.options, ctx.options["channel_dim"]
    grad = grad.to(torch.promote_types(grad.dtype, ctx.dtype))
    if not options["keepdim"]:
        grad = grad.unsqueeze(axis)
    if ctx.channels == 1:
        return (grad,)
    # Weights stay Python numbers: a tensor of them would be a copy to the GPU on every call.
    weights = luma_for(ctx.dtype, options["standard"], options["weights"]).weights
    planes = [grad * weight for weight in (weights[::-1] if options["bgr"] else weights)]
    if ctx.channels == 4:
        planes.append(torch.zeros_like(grad))
    return (torch.cat(planes, axis),)


def _tangent(call: Call, tangents: Tensors) -> torch.Tensor:
    return call.again(image=tangents[0])


def _batch(call: Call, batched: Collection[str], result: Result) -> torch.Tensor:
    axis = call.options["channel_dim"]
    return call.again(channel_dim=axis if axis < 0 else axis + 1)


def _shardings(shapes: Shapes, options: Mapping[str, Any]) -> Iterator[Sharding]:
    rank = len(shapes["image"])
    channels = options["channel_dim"] % rank
    for axis in range(rank):
        if axis != channels:
            moves_up = axis > channels and not options["keepdim"]
            yield {"out": axis - moves_up, "image": axis}


RULES = Rules(_save, _backward, _tangent, _batch, _shardings)
