"""In the mode, `transformers` does not copy keys and values for each query head.

It makes those copies whenever there is a mask, since torch's fast kernels then cannot share a key
head. pmpp's kernel can, with the same bits.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from pmpp.integrations.transformers.mode import is_in_mode
from pmpp.nn.product import is_plain
from pmpp.ops.attention.op import DTYPES, MOST_SIZE

MODULE = "transformers.integrations.sdpa_attention"


def install(undo: contextlib.ExitStack) -> None:
    module = sys.modules[MODULE]
    undo.enter_context(
        mock.patch.object(module, "use_gqa_in_sdpa", _widened(module.use_gqa_in_sdpa))
    )


@functools.cache  # A new wrapper at each installation would make Dynamo compile again.
def _widened(use_gqa_in_sdpa: Callable[..., bool]) -> Callable[..., bool]:
    from pmpp.invariance import install as mode  # Importing pmpp does not load the routes.

    def shares_key_heads(mask: torch.Tensor | None, key: torch.Tensor, *others: Any) -> bool:
        is_served = key.device.type == mode.DEVICE_TYPE and key.dtype in DTYPES and is_plain(key)
        is_routed = is_served and key.shape[-1] <= MOST_SIZE and is_in_mode()
        return is_routed or use_gqa_in_sdpa(mask, key, *others)

    return shares_key_heads
