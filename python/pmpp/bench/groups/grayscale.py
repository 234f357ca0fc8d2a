"""grayscale against the weighted sum in torch, and against torchvision."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.kernel_case import Function, KernelCase
from pmpp.bench.machine import Machine
from pmpp.bench.targets import BOTH, Group, Memory, Speed

LARGE = 8192
WEIGHTS = (0.2989, 0.5870, 0.1140)


def expression(
    channel_dim: int = -1, out_dtype: torch.dtype | None = None, weights: Sequence[float] = WEIGHTS
) -> Function:
    def weighted_sum(image: torch.Tensor) -> torch.Tensor:
        red, green, blue = image.to(torch.promote_types(image.dtype, torch.float32)).unbind(
            channel_dim
        )[:3]
        gray = weights[0] * red + weights[1] * green + weights[2] * blue
        dtype = out_dtype or image.dtype
        # Adding a half is the cheapest way for the peer to round.
        return (gray if dtype.is_floating_point else gray + 0.5).to(dtype)

    return weighted_sum


def torchvision_peer() -> dict[str, Function]:
    if not importlib.util.find_spec("torchvision"):
        return {}
    from torchvision.transforms.v2.functional import rgb_to_grayscale

    return {"torchvision": lambda image: rgb_to_grayscale(image.movedim(-1, -3)).squeeze(-3)}


def _case(
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.uint8,
    **options: Any,
) -> KernelCase:
    return KernelCase(
        f"grayscale {name}",
        lambda machine: [machine.random(*shape, dtype=dtype)],
        partial(pmpp.grayscale, **options),
        expression(**options),
    )


def _odd_crop(machine: Machine) -> list[torch.Tensor]:
    return [machine.random(LARGE, LARGE, 3, dtype=torch.uint8)[1:-1, 3:-2]]


_MEMORY = Memory("out")

GROUPS = [
    Group(
        "grayscale-fp32",
        "Interleaved fp32, against the weighted sum in eager and compiled torch",
        [
            _case(f"fp32 {side}x{side}", (side, side, 3), torch.float32)
            for side in (512, 1024, 2048, 4096, 8192, 16384)
        ],
        [*(Speed("minimum", 0.98, "compiled", backend) for backend in BOTH), _MEMORY],
    ),
    Group(
        "grayscale-uint8",
        "Interleaved uint8, against the weighted sum and torchvision",
        [
            replace(_case(name, shape), other_peers=torchvision_peer)
            for name, shape in [
                ("uint8 8192x8192", (LARGE, LARGE, 3)),
                ("uint8 32 frames of 1080p", (32, 1080, 1920, 3)),
            ]
        ],
        [Speed("minimum", 1.05, "best"), Speed("minimum", 10, "torchvision"), _MEMORY],
    ),
    Group(
        "grayscale-layouts",
        "8192x8192 in other layouts and dtypes, against the weighted sum",
        [
            _case("uint8 planar", (3, LARGE, LARGE), channel_dim=0),
            _case("uint8 RGBA", (LARGE, LARGE, 4)),
            KernelCase("grayscale uint8 odd-width crop", _odd_crop, pmpp.grayscale, expression()),
            _case(
                "uint8 to fp16",
                (LARGE, LARGE, 3),
                out_dtype=torch.float16,
                weights=[weight / 255 for weight in WEIGHTS],
            ),
            _case("fp16", (LARGE, LARGE, 3), torch.float16),
            _case("fp32 planar", (3, LARGE, LARGE), torch.float32, channel_dim=0),
        ],
        [Speed("minimum", 0.98, "best"), _MEMORY],
    ),
]
