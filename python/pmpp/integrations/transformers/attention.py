"""`attn_implementation="pmpp"`, which in the mode also replaces a model's default attention."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from pmpp.integrations.transformers import attention_batching as batching
from pmpp.integrations.transformers import attention_layout as layouts
from pmpp.integrations.transformers.attention_choice import (
    DEFAULTS,
    NAME,
    PAGED_NAME,
    is_routed,
    is_stock,
    leaves_masks_unread,
    takes_over,
)
from pmpp.integrations.transformers.attention_layout import Layout
from pmpp.integrations.transformers.mode import warn_once
from pmpp.invariance.attention import attend_heads, autocast
from pmpp.nn.product import is_plain
from pmpp.ops.attention.op import DTYPES, MOST_SIZE

MODULE = "transformers.modeling_utils"

Tensor = torch.Tensor
#: Arguments by which a few models ask for more than pmpp's attention does.
_UNKNOWN = "indices", "block_indices", "sinks"


def forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """The function of `attn_implementation="pmpp"`."""
    q, k, v = autocast(query, key, value)
    unknown = [f"it is given {name}" for name in _UNKNOWN if kwargs.get(name) is not None]
    if reason := _why_not(q, k, v, kwargs) or " and ".join(unknown):
        raise ValueError(
            f'pmpp: attn_implementation="{NAME}" cannot run {type(module).__name__}, since {reason}'
        )
    return _attend(module, q, k, v, attention_mask, getattr(module, "is_causal", False), kwargs)


def _in_place_of(
    name: str,
    theirs: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In the mode. What goes back to `theirs` meets the mode's routes, and their warnings."""
    config: Any = getattr(module, "config", None)
    is_served = "write_index" not in kwargs or leaves_masks_unread(type(config))
    if is_served and not args and takes_over(name, type(config), query.device.type):
        q, k, v = autocast(query, key, value)
        is_eager = name.endswith("eager")
        wants_weights = is_eager and kwargs.get("output_attentions", config.output_attentions)
        if not (wants_weights or _why_not(q, k, v, kwargs)):
            is_causal = not is_eager and getattr(module, "is_causal", True)
            return _attend(module, q, k, v, attention_mask, is_causal, kwargs)
    if isinstance(attention_mask, Layout):
        attention_mask = attention_mask.build(**attention_mask.given)
    return theirs(module, query, key, value, attention_mask, *args, **kwargs)


def _why_not(q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> str | None:
    if dropout := kwargs.get("dropout"):
        return f"its dropout is {dropout}"
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        return f"its queries, keys and values are {q.dtype}, {k.dtype} and {v.dtype}"
    if not (is_plain(q) and is_plain(k)):
        return f"its queries and keys are {type(q).__name__} and {type(k).__name__} on {q.device}"
    if not (q.dim() == k.dim() == 4 and k.shape[:3] == v.shape[:3] and k.shape[2] > 0):
        return f"its shapes are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    if k.shape[3] > MOST_SIZE or v.shape[3] > MOST_SIZE:
        return f"its heads have {k.shape[3]} and {v.shape[3]} columns, over {MOST_SIZE}"
    return None


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, kwargs: dict[str, Any]
) -> tuple[Tensor, None]:
    """`is_causal` holds where there is no mask, and the keyword arguments do not say."""
    scale = kwargs.get("scaling")
    scores: dict[str, Any] = {}
    if softcap := kwargs.get("softcap"):
        scores["softcap"] = float(softcap)
    if (sinks := kwargs.get("s_aux")) is not None:
        scores["sinks"] = _addable(sinks, q)
    if "write_index" in kwargs:
        return batching.attend(module, q, k, v, scale, scores, kwargs), None

    # A query from a later step cannot tell the keys that an indexer has left out from padding.
    is_sparse = getattr(module, "indexer", None) is not None
    if is_sparse and k.shape[2] > q.shape[2] and is_routed(q.device.type):
        warn_once("sparse attention gives other bits in decode than in prefill")
    bias = kwargs.get("position_bias")
    if isinstance(mask, Layout) and not _fits(mask, q, k, bias):
        mask = mask.build(**mask.given)
    if not isinstance(mask, Layout):
        is_causal = is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
        options = _without_layout(q, k, mask, is_causal, kwargs)
    else:
        is_open = mask.may_be_packed and bias is None
        mask, options = mask.mask, layouts.find_sequences(mask, kwargs) if is_open else mask.options
        if "cu_seqlens_k" in options and k.shape[2] != q.shape[2]:  # A static cache's unused part.
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if bias is not None and mask is not None:
        options = {**options, "extents": None}
        mask = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    elif bias is not None:
        mask = bias
    if mask is not None and mask.dtype != torch.bool:
        mask = _addable(mask, q)
    if q.shape[0] != k.shape[0]:  # As for learned queries, which the whole batch shares.
        rows = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(rows, -1, -1, -1) for x in (q, k, v))
    result = attend_heads(q, k, v, mask, scale, **scores, **options)[0]
    return result.transpose(1, 2).contiguous(), None


def _addable(tensor: Tensor, q: Tensor) -> Tensor:
    """An integer tensor stays as it is, for the op to refuse."""
    return tensor.float() if tensor.dtype != q.dtype and tensor.is_floating_point() else tensor


def _fits(layout: Layout, q: Tensor, k: Tensor, bias: Tensor | None) -> bool:
    """Whether the layer has the sizes that were described. Sequences cannot come with a bias."""
    if "lower_right" not in layout.options and "cu_seqlens_q" not in layout.options:
        return True
    is_described = (q.shape[2], k.shape[2]) == (layout.given["q_length"], layout.given["kv_length"])
    return is_described and (bias is None or "cu_seqlens_q" not in layout.options)


def _without_layout(
    q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The op's options beside a caller's own mask, or none, which mean what they do for sdpa."""
    queries, positions = q.shape[2], kwargs.get("position_ids")
    if mask is None:
        return {"is_causal": True} if is_causal and queries > 1 else {}
    window = kwargs.get("sliding_window")
    if not window or k.shape[2] <= queries:
        return {}
    if positions is not None and positions.dim() == 2 and positions.shape[1] >= queries:
        return {"positions": positions[:, -queries:]}
    if k.shape[2] >= window and is_routed(q.device.type):
        warn_once("a layer with a sliding window got neither lengths nor position_ids")
    return {}


def _mask(**given: Any) -> Any:
    """The mask function of `attn_implementation="pmpp"`.

    A model that reads its masks gets those of eager attention, which all such models expect.
    """
    masking = sys.modules[layouts.MODULE]
    if leaves_masks_unread(type(given.get("config"))):
        return layouts.describe(masking.sdpa_mask, given)
    return masking.eager_mask(**given)


def register() -> None:
    interface = sys.modules[MODULE].AttentionInterface
    interface.register(NAME, forward)
    interface.register(PAGED_NAME, forward)


def register_mask() -> None:
    sys.modules[layouts.MODULE].AttentionMaskInterface.register(NAME, _mask)
    layouts.name_packed_masks()


def install(undo: contextlib.ExitStack) -> None:
    interface = sys.modules[MODULE].AttentionInterface
    undo.enter_context(
        mock.patch.object(interface, "get_interface", _redirected(interface.get_interface))
    )


def install_masks(undo: contextlib.ExitStack) -> None:
    registry = sys.modules[layouts.MODULE].AttentionMaskInterface
    for name in "sdpa", "eager":
        theirs = registry()[name]
        undo.callback(registry.register, name, theirs)
        registry.register(name, _described(name, theirs))


@functools.cache  # A new wrapper at each installation would make Dynamo compile again.
def _redirected(get_interface: Callable[..., Any]) -> Callable[..., Any]:
    def redirected(registry: Any, attn_implementation: str | None, default: Any) -> Any:
        theirs = get_interface(registry, attn_implementation, default)
        if attn_implementation in DEFAULTS and is_stock(theirs):
            return functools.partial(_in_place_of, attn_implementation, theirs)
        return theirs

    return redirected


@functools.cache
def _described(name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    def mask(*args: Any, **given: Any) -> Any:
        kind, device = type(given.get("config")), torch.device(given.get("device", "cpu"))
        if not args and takes_over(name, kind, device.type) and leaves_masks_unread(kind):
            return layouts.describe(theirs, given)
        if name == "eager" and is_routed(device.type) and _has_holes(given):
            warn_once("eager attention is not invariant to padding between a row's tokens")
        return theirs(*args, **given)

    return mask


def _has_holes(given: dict[str, Any]) -> bool:
    """This waits for the GPU, as the library's masks for sdpa do, so not in decoding or a trace."""
    padding = given.get("attention_mask")
    if not isinstance(padding, Tensor) or sys.modules[layouts.MODULE].is_tracing(padding):
        return False
    if padding.dim() != 2 or given.get("q_length") == 1:
        return False
    return bool(((padding[:, 1:] > padding[:, :-1]).sum(1) + padding[:, 0] > 1).any())
