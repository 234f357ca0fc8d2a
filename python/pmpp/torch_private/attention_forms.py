"""Where torch computes the forms of attention that never reach its `scaled_dot_product_attention`.

A *form* stands in for one of them. It takes the device type that it serves and then the arguments
of the public function, and returns `NotImplemented` to leave the call to torch.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from pmpp.torch_private.dispatch import Overload

BIAS = "torch.nn.attention.bias"
JAGGED = "torch.nested._internal.ops"
VARLEN = "torch.nn.attention.varlen"


def biased(form: Callable[..., Any], device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Within the block, calls whose mask is a `CausalBias` go to `form` first."""
    bias = sys.modules[BIAS].CausalBias
    dispatch = staticmethod(_before(bias._dispatch, form, device_type))
    return mock.patch.object(bias, "_dispatch", dispatch)


def jagged(form: Callable[..., Any], device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Within the block, calls on jagged tensors go to `form` first."""
    module, name = sys.modules[JAGGED], "jagged_scaled_dot_product_attention"
    return mock.patch.object(module, name, _before(getattr(module, name), form, device_type))


@functools.cache  # A new wrapper at each installation would make Dynamo compile again.
def _before(
    on_torch: Callable[..., Any], form: Callable[..., Any], device_type: str
) -> Callable[..., Any]:
    def attention(*args: Any, **kwargs: Any) -> Any:
        result = form(device_type, *args, **kwargs)
        return on_torch(*args, **kwargs) if result is NotImplemented else result

    return attention


def varlen_ops() -> tuple[Overload, Overload | None]:
    """The ops behind `varlen_attn` and `varlen_attn_out`. Older versions lack the second."""
    ops = torch.ops.torch_attn
    has_out = hasattr(ops, "_varlen_attn_out")
    return ops._varlen_attn.default, ops._varlen_attn_out.default if has_out else None


def jagged_like(values: torch.Tensor, other: Any) -> torch.Tensor:
    """Keeps the shortest and longest length, which torch would otherwise read from the GPU."""
    # The public `nested_tensor_from_jagged` refuses to be traced.
    return sys.modules["torch.nested._internal.nested_tensor"].nested_view_from_values_offsets(
        values,
        other.offsets(),
        min_seqlen=other._maybe_min_seqlen,
        max_seqlen=other._maybe_max_seqlen,
    )
