"""In the mode, experts run one algorithm, whatever the number of tokens.

`batched_mm` multiplies a weight by a column, and so sums in another order than `grouped_mm`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from pmpp.integrations.transformers.mode import is_in_mode, warn_once
from pmpp.nn.product import is_plain
from pmpp.ops.grouped.function import grouped_matmul

MODULE = "transformers.integrations.moe"

#: `generate` switches to the first for decoding, and the second picks by token count.
_BY_TOKEN_COUNT = "batched_mm", "auto"
#: These launch kernels of other libraries, which the mode's routes never see.
_EXTERNAL = "deepgemm", "sonicmoe"


def install(undo: contextlib.ExitStack) -> None:
    moe = sys.modules[MODULE]
    # The registry of FP8 experts derives from this class, and so is covered too.
    for owner, name, wrap in (
        (moe.ExpertsInterface, "get_interface", _pinned),
        (moe, "_grouped_mm", _without_sync),
    ):
        undo.enter_context(mock.patch.object(owner, name, wrap(moe, getattr(owner, name))))


@functools.cache  # A new wrapper at each installation would make Dynamo compile again.
def _pinned(moe: Any, get_interface: Callable[..., Any]) -> Callable[..., Any]:
    def pinned(registry: Any, experts_implementation: str | None, default: Any) -> Any:
        name = experts_implementation
        if is_in_mode():
            is_covered = type(registry) is moe.ExpertsInterface
            if not is_covered:
                warn_once(f"pmpp has no kernels for the experts of {type(registry).__name__}")
            if name in _BY_TOKEN_COUNT or (is_covered and name in _EXTERNAL):
                name = "grouped_mm"
        return get_interface(registry, name, default)

    return pinned


@functools.cache
def _without_sync(moe: Any, grouped_mm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """torch compiles its grouped product only for bf16.

    For other dtypes, `transformers` then reads the offsets on the host, which fails a CUDA graph's
    capture. pmpp's op compiles for all of them, and is what the eager call is routed to.
    """
    from pmpp.invariance import install as mode  # Importing pmpp does not load the routes.

    def product(input: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        device = weight.device.type
        is_served = device == mode.DEVICE_TYPE and is_plain(input) and is_plain(weight)
        if not (is_served and is_in_mode()) or moe._can_use_grouped_mm(input, weight, offs):
            return grouped_mm(input, weight, offs)
        with torch.autocast(device, enabled=False):  # torch's op ignores autocast.
            return grouped_matmul(input.to(weight.dtype), weight, offs)

    return product
