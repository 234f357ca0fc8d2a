"""What `transformers` hands pmpp's attention in place of a square mask.

A model makes its masks once a step, and passes them to its layers unread. A `Layout` takes the
place of one, and holds the lengths, padding and window that it would have been built from.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from pmpp.integrations.transformers.recurrent_functions import POSITIONS

MODULE = "transformers.masking_utils"

Tensor = torch.Tensor


@dataclasses.dataclass(eq=False)
class Layout:
    """Code that reads it as a tensor gets the square mask after all."""

    #: The mask function of `transformers` that this stands in for, and its arguments.
    build: Callable[..., Tensor | None]
    given: dict[str, Any]
    #: The `mask` of pmpp's op, and its other arguments that say what a query sees.
    mask: Tensor | None
    options: dict[str, Any]
    #: True while the rows may yet turn out to be packed, by what a layer is given.
    may_be_packed: bool = False
    #: `transformers` takes a mask of two axes for padding that is still to be expanded.
    ndim = 4

    def square(self) -> Any:
        forced = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return self.build(**{**self.given, **forced})

    def to(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over several devices moves each layer's arguments."""
        if args or "dtype" in kwargs or not isinstance(target, torch.device | str | int):
            return self.square().to(target, *args, **kwargs)

        def move(value: Any) -> Any:
            return value.to(target, **kwargs) if isinstance(value, Tensor) else value

        options = {name: move(value) for name, value in self.options.items()}
        return Layout(self.build, self.given, move(self.mask), options, self.may_be_packed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.square(), name)

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps only the last queries for its last layers, which needs no square."""
        is_sliced = isinstance(index, tuple) and all(isinstance(x, slice) for x in index)
        if is_sliced and len(index) == 4 and isinstance(first := index[2].start, int):
            whole, queries = slice(None), self.given["q_length"]
            if first <= 0 and index == (whole, whole, slice(first, None), whole):
                if not 0 < -first < queries:
                    return self
                offset = self.given["q_offset"] + queries + first
                return describe(self.build, {**self.given, "q_length": -first, "q_offset": offset})
        return self.square()[index]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return function(*map(_read, args), **{key: _read(x) for key, x in (kwargs or {}).items()})


def _read(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read, value))
    return value.square() if isinstance(value, Layout) else value


def _forward_operator(name: str) -> None:
    setattr(Layout, name, lambda self, *others: getattr(self.square(), name)(*_read(others)))


for _name in [
    "invert",
    "and",
    "or",
    "eq",
    "ne",
    "lt",
    "gt",
    "add",
    "radd",
    "sub",
    "rsub",
    "mul",
    "rmul",
]:
    _forward_operator(f"__{_name}__")


def describe(build: Callable[..., Tensor | None], given: dict[str, Any]) -> Layout | Tensor | None:
    """What `build(**given)` would mask. It stays a tensor where lengths cannot express it."""
    padding = given.get("attention_mask")
    if isinstance(padding, Layout):  # With a static cache, `generate` has described it already.
        return padding
    masking = sys.modules[MODULE]
    queries, keys = given["q_length"], given["kv_length"]
    first_query, first_key = given.get("q_offset", 0), given.get("kv_offset", 0)
    is_counted = isinstance(first_query, Tensor)
    if is_counted:  # A static cache will advance this tensor in place.
        given = {**given, "q_offset": first_query.clone()}
    is_causal, window = "allow_is_bidirectional_skip" not in given, given.get("local_size")
    is_chunked = window and window == getattr(given.get("config"), "attention_chunk_size", None)
    is_packed = getattr(given.get("mask_function"), "__name__", "") == "packed"
    # Skipping the mask is allowed only where nothing was laid over the causal or the full one.
    is_plain = given.get("allow_is_causal_skip" if is_causal else "allow_is_bidirectional_skip")
    padding = masking.prepare_padding_mask(padding, keys, first_key)

    options: dict[str, Any] = {}
    is_sliding = is_causal and window and not is_chunked
    if is_sliding and not is_packed and (is_counted or first_query >= window):
        slots = torch.arange(queries, device=given["device"]) + first_query
        options["positions"] = slots[None] if padding is None else padding.cumsum(1)[:, slots] - 1

    used = first_query + queries - first_key
    is_whole = not is_counted and used == keys
    is_simple = is_plain or (is_packed and queries == keys and not given.get("use_vmap"))
    is_banded = is_causal or window
    fits = is_whole or not is_banded or (is_causal and (is_counted or used < keys))
    if queries == 1 or is_chunked or not (is_simple and fits):
        mask = build(**given)
        is_bare = not is_sliding or (mask is None and queries > 1)
        return mask if is_bare else Layout(build, given, mask, options)

    if is_banded:
        options.update(is_causal=is_causal, lower_right=True)
    if window:
        left, right = (window - 1, -1) if is_causal else (window, window)
        options.update(window_left=left, window_right=right)
    rows, device = given["batch_size"], given["device"]
    if is_banded and not is_whole:
        options["seqused_k"] = torch.zeros(rows, dtype=torch.int64, device=device) + used
    if is_packed:
        row, token = torch.arange(rows, device=device)[:, None], torch.arange(keys, device=device)
        goes_on = given["mask_function"](row, 0, token[None, 1:], token[None, :-1])
        return Layout(build, given, None, {**options, **_sequences(~goes_on.expand(rows, -1))})
    if padding is None:
        is_first = not is_counted and first_query == 0 and (is_causal or queries == keys)
        return Layout(build, given, None, options, may_be_packed=is_first)
    mask = padding[:, None, None, first_key : first_key + keys]
    # As for sdpa, an eager call waits for the GPU here, to spare its layers a mask of all ones.
    if not masking.is_tracing(mask) and mask.all():
        return Layout(build, given, None, options)
    if is_banded:  # The layers share one scan.
        mask = mask.expand(rows, 1, queries, keys)
        band = {name: value for name, value in options.items() if name != "positions"}
        options["extents"] = torch.ops.pmpp._mask_extents.default(mask, **band)
    return Layout(build, given, mask, options)


def find_sequences(layout: Layout, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The layout's options, with the sequences that a layer's keyword arguments show.

    `transformers` finds packed rows only when there is no cache, and ignores cumulative lengths.
    """
    options, positions = layout.options, kwargs.get("position_ids", kwargs.get(POSITIONS))
    rows, queries = layout.given["batch_size"], layout.given["q_length"]
    if (cu_seqlens := kwargs.get("cu_seq_lens_q")) is not None and rows == 1:
        found = {
            "cu_seqlens_q": cu_seqlens,
            "cu_seqlens_k": kwargs.get("cu_seq_lens_k", cu_seqlens),
        }
    elif options.get("is_causal") and _has_shape(positions, rows, queries):
        assert positions is not None
        found = _sequences((positions[:, 1:] <= positions[:, :1]).expand(rows, -1))
    else:
        return options
    options = {**options, **found, "seqused_k": None}
    # Dynamo refuses side effects under a checkpoint. It merges the repeats of a training graph.
    if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
        layout.options, layout.may_be_packed = options, False
    return options


def _has_shape(positions: Tensor | None, rows: int, queries: int) -> bool:
    return positions is not None and positions.shape in ((1, queries), (rows, queries))


def _sequences(starts: Tensor) -> dict[str, Tensor]:
    """Cumulative lengths, from whether each token after a row's first starts a sequence.

    Counting the sequences would wait for the GPU, so there is room for one to each token.
    """
    counts = torch.nn.functional.pad(starts, (1, 0), value=True).flatten().cumsum(0)
    wanted = torch.arange(counts.shape[0] + 1, device=counts.device)
    cu_seqlens = torch.searchsorted(counts, wanted, right=True, out_int32=True)
    return {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}


def name_packed_masks() -> None:
    """Has `transformers` name a mask function `packed` if packing is all that was laid over it.

    Its closure says as much, but torch 2.11's Dynamo cannot read closures. No mask changes.
    """
    masking: Any = sys.modules[MODULE]
    theirs = masking.and_masks

    @functools.wraps(theirs)
    def and_masks(*parts: Callable[..., Tensor]) -> Callable[..., Tensor]:
        whole = theirs(*parts)
        names = [getattr(part, "__name__", "") for part in parts]
        is_overlay = names[1:] == ["inner_mask"] and names[0] != "or_mask"
        if not (is_overlay and parts[1].__code__.co_freevars == ("packed_sequence_mask",)):
            return whole

        def packed(batch_idx: Tensor, head_idx: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return whole(batch_idx, head_idx, q_idx, kv_idx)

        return packed

    masking.and_masks = and_masks
