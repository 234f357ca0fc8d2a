"""pmpp's attention under continuous batching, as in `generate_batch`.

`transformers` keeps block tables for FlashAttention, which it knows by name, and its newer versions
refuse other names. So `extend` wraps the places that ask. For a model with any other attention,
the wrappers only keep the mode's CUDA graphs apart from the others.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pmpp.integrations.transformers import batching_graphs as graphs
from pmpp.integrations.transformers.attention_choice import (
    NAME,
    PAGED_NAME,
    is_ours,
    leaves_masks_unread,
    takes_over,
)
from pmpp.invariance.attention import attend_heads

MODULE = "transformers.generation.continuous_batching"

Tensor = torch.Tensor
_MANAGERS: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclasses.dataclass
class Pages:
    """How a step's layers read the cache in place, which `transformers` would gather for each."""

    cache: Any
    block_table: Tensor
    lengths: Tensor
    #: Whether each sequence has one query.
    is_decoding: bool

    def of_layer(self, layer: int) -> tuple[Tensor, Tensor]:
        """Keys and values, of shape (pages, heads, page size, head size)."""
        cache = self.cache
        if hasattr(cache, "layer_to_allocator"):
            k, v = cache.layer_to_allocator[layer].get_cache_for_block_table(layer)
        else:
            index, shape = cache.layer_index_to_group_indices[layer][1], (-1, cache.block_size)
            k, v = (x[index].unflatten(0, shape) for x in (cache.key_cache, cache.value_cache))
        return k.transpose(1, 2), v.transpose(1, 2)


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    options: dict[str, Any],
    kwargs: dict[str, Any],
) -> Tensor:
    """One layer's attention over a step's packed tokens, which come with no mask."""
    if (cache := kwargs.get("cache")) is not None:  # Newer versions have updated it already.
        updated = cache.update(k, v, module.layer_idx, kwargs["read_index"], kwargs["write_index"])
        k, v = (x.transpose(0, 1)[None] for x in updated)
    window = kwargs.get("sliding_window") or getattr(module, "sliding_window", None)
    if window:
        options.update(window_left=window - 1, positions=kwargs.get("position_ids"))
    if (pages := kwargs.get("pmpp_pages")) is None:
        lengths = kwargs["cu_seq_lens_k"]
        if isinstance(lengths, dict):
            lengths = lengths["sliding_attention" if window else "full_attention"]
        options.update(cu_seqlens_k=lengths)
    else:
        k, v = pages.of_layer(module.layer_idx)
        options.update(block_table=pages.block_table, seqused_k=pages.lengths)
    if pages is not None and pages.is_decoding and not window:
        result = attend_heads(q.transpose(0, 2), k, v, None, scale, **options)[0].transpose(0, 2)
    else:
        options.update(cu_seqlens_q=kwargs["cu_seq_lens_q"], is_causal=True, lower_right=True)
        result = attend_heads(q, k, v, None, scale, **options)[0]
    return result.transpose(1, 2).contiguous()


def _with_pages(batch: dict[str, Any]) -> dict[str, Any]:
    """The step's arguments, such that the cache is only written and the layers read its pages."""
    cache, table, (slots, *_) = batch["cache"], batch["block_table"], batch["read_index"]
    # A cache has a block table only if all its layers attend to all tokens, as one group.
    if cache.max_blocks_per_request == 0 or (table is None and slots.numel() == 0):
        return batch
    if hasattr(cache, "layer_to_allocator"):
        (allocator,) = cache.cache_allocators.values()
        size, trash = allocator.tokens_per_page, allocator.write_trash_index
    else:
        size, trash = cache.block_size, cache.write_trash_index
    cu_seqlens, written = _only(batch["cu_seq_lens_k"]), batch["write_index"]
    lengths = cu_seqlens.diff()
    if table is None:
        longest = _only(batch.get("max_length_k", batch.get("max_seqlen_k")))
        firsts = cu_seqlens[:-1, None] + torch.arange(0, longest, size, device=slots.device)
        pages = Pages(cache, slots[firsts.clamp(max=len(slots) - 1)] // size, lengths, False)
    else:
        last = (lengths - 1).clamp(min=0).long()
        page = table[0].gather(1, last[:, None] // size)[:, 0].long()
        written = [(page * size + last % size).where(lengths > 0, trash)]
        pages = Pages(cache, table[0], lengths, True)
    changed = {"read_index": [slots[:0]], "write_index": written, "block_table": None}
    return {**batch, **changed, "pmpp_pages": pages}


def _only(value: Any) -> Any:
    return value["full_attention"] if isinstance(value, dict) else value


def _switch(
    theirs: Callable[..., Any], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    """The manager puts the model's own implementation back when it stops."""
    name, kind = model.config._attn_implementation, type(model.config.get_text_config())
    is_taken = takes_over(name, kind, model.device.type) and leaves_masks_unread(kind)
    # A manager that is kept for later calls has no masks, and so needs pmpp's attention for good.
    if not (is_ours(model.config) or is_taken or manager in _MANAGERS):
        return theirs(manager, model, *args, **kwargs)  # type: ignore[no-any-return]
    _MANAGERS.add(manager)
    graphs.note_model(model)
    # Older versions build masks under a name that lacks the prefix, and newer ones warn of it.
    has_prefix = "paged|sdpa" in sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    if name != (target := PAGED_NAME if has_prefix else NAME):
        model.set_attn_implementation(target)
        manager._original_attn_impl = name


def _needs_no_mask(theirs: Callable[..., bool], config: Any = None, **kwargs: Any) -> bool:
    return is_ours(config) or theirs(config, **kwargs)


def _keep_block_table(theirs: Callable[..., Any], config: Any, settings: Any, *args: Any) -> None:
    """Turns the table off only for layers that have none. Older caches see to that themselves."""
    module = sys.modules[theirs.__module__]
    if not is_ours(config):
        theirs(config, settings, *args)
    elif allocators := getattr(module, "ATTN_TYPE_TO_ALLOCATOR", None):
        kinds = module.group_layers_by_attn_type(config)
        if not all(allocators[kind].supports_block_table for kind in kinds):
            settings.max_blocks_per_request = 0


def _step(theirs: Callable[..., Any], runner: Any, model: Any, batch_data: Any, *args: Any) -> Any:
    return theirs(
        runner, model, _with_pages(batch_data) if is_ours(model.config) else batch_data, *args
    )


def extend() -> None:
    """A place that this version of `transformers` lacks is left out."""
    for path, name, wrapper in (
        ("continuous_api.ContinuousBatchingManager", "switch_to_cb_friendly_attn", _switch),
        ("cache", "is_flash_attention_requested", _needs_no_mask),
        ("initialization", "ensure_decode_fast_path_is_available", _keep_block_table),
        ("initialization", "ensure_block_table_is_available", _keep_block_table),
        ("model_runner.ModelRunner", "_forward_process_and_sample", _step),
        ("initialization", "is_flash_attention_requested", graphs.defaults_to_graphs),
        ("model_runner.ModelRunner", "_capture_graph", graphs.capture),
        ("model_runner.ModelRunner", "run_one_warmup", graphs.warm_up),
        ("input_outputs.ContinuousBatchingIOs", "_get_graph_key", graphs.graph_key),
        ("continuous_api.ContinuousBatchProcessor", "_generation_step", graphs.step),
    ):
        owner: Any = sys.modules[MODULE]
        for part in path.split("."):
            owner = getattr(owner, part, None)
        if hasattr(owner, name):
            setattr(owner, name, _wrapped(getattr(owner, name), wrapper))


def _wrapped(theirs: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(theirs, *args, **kwargs)

    return function
