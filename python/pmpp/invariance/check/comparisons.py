"""The pairs of runs that must have the same bits, and how their outputs are compared."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from pmpp.invariance.check.batch import LENGTHS, MASK, Batch
from pmpp.invariance.check.rows import Part, bits, tensors_in

Outputs = dict[str, torch.Tensor]
#: The tokens at the end of a sequence that are decoded one at a time.
DECODE_STEPS = 2
#: The names under which `transformers` models return a cache and take it back.
_CACHES = "cache", "past_key_values", "cache_params"


class Incomparable(Exception):
    """The message is a clause that says why a comparison cannot be made."""


class Pair(NamedTuple):
    """Each of the first two sets up a run, and returns the call whose outputs count."""

    alone: Callable[[], Callable[[], Any]]
    together: Callable[[], Callable[[], Any]]
    #: What the first run's outputs are of the second's.
    part: Part
    #: The two runs, in words.
    words: tuple[str, str] = ("alone", "in the batch")
    #: Whether the first run may end before the second, as `generate` does at an end token.
    may_end_early: bool = False


def outputs_of(call: Callable[[], Any]) -> Outputs:
    """They are copied, since a CUDA graph's next replay would overwrite them."""
    return {path: x.detach().clone() for path, x in tensors_in(call(), "output")}


def in_the_batch(batch: Batch, part: Part) -> Pair:
    return Pair(
        partial(batch.call, part), batch.call, part, may_end_early=batch.method == "generate"
    )


def has_cache(batch: Batch) -> bool:
    """Whether the call is a forward pass, and the model's config says that it can keep a cache."""
    return batch.is_forward and hasattr(batch.config, "use_cache")


def has_gradients(batch: Batch) -> bool:
    weights = batch.root.parameters() if batch.root is not None and batch.is_forward else ()
    return any(each.requires_grad for each in weights)


def in_steps(batch: Batch, part: Part) -> Pair:
    """The last token of a sequence, from decoding and from prefill."""
    if getattr(batch.config, "is_encoder_decoder", False):
        raise Incomparable("the model is an encoder-decoder")
    tokens = part.tokens or tuple(range(batch.width))
    first = max(len(tokens) - DECODE_STEPS, 1)

    def call(start: int, stop: int, **cache: Any) -> Callable[[], Any]:
        piece = replace(part, tokens=tokens[start:stop], width=batch.width)
        return batch.call(piece, **dict.fromkeys((MASK, *LENGTHS)), use_cache=True, **cache)

    def last_step() -> Callable[[], Any]:
        step = call(0, first)
        for at in range(first, len(tokens)):
            fields = getattr(step(), "__dict__", {})
            name = next((each for each in _CACHES if fields.get(each) is not None), None)
            if name is None:
                raise Incomparable("the model returns no cache")
            step = call(at, at + 1, **{name: fields[name]})
        return step

    last = Part(0, 1, (len(tokens) - 1,), len(tokens))
    return Pair(last_step, partial(call, 0, len(tokens)), last, ("in decode", "in prefill"))


def with_gradients(batch: Batch, part: Part) -> Pair:
    if torch.is_inference_mode_enabled():
        raise Incomparable("inference mode is on")
    plain, words = partial(batch.call, part), ("with gradients", "without them")
    return Pair(lambda: torch.enable_grad()(plain()), plain, Part(0, 1), words)


def difference(pair: Pair, alone: Outputs, together: Outputs) -> str | None:
    """Describes the first output that differs."""
    part, (first, second) = pair.part, pair.words
    if pair.may_end_early:
        together = {p: _as_far_as(x, alone[p], part) for p, x in together.items() if p in alone}
    if together.keys() != alone.keys():
        return f"the outputs are {sorted(together)} {second} and {sorted(alone)} {first}"
    paths = [path for path, single in alone.items() if _belongs(part, together[path], single)]
    if not paths:
        raise Incomparable("the model returns no tensor with a batch axis")
    for path in paths:
        whole, single = together[path], alone[path]
        fewest = None
        for piece in part.candidates(whole, single.shape) if whole.dtype == single.dtype else ():
            changed = int((bits(piece) != bits(single)).any(-1).sum())
            fewest = changed if fewest is None else min(fewest, changed)
            if not fewest:
                break
        if fewest is None:
            shapes = (
                f"{path} is {whole.dtype} {tuple(whole.shape)} {second} "
                f"and {single.dtype} {tuple(single.shape)} {first}"
            )
            if len(part.tokens) < part.width and whole.dtype == single.dtype:
                raise Incomparable(f"{shapes}, so its tokens cannot be matched")
            return shapes
        if fewest:
            return f"{fewest} of the {single.numel()} elements of {path} changed"
    return None


def _as_far_as(whole: torch.Tensor, single: torch.Tensor, part: Part) -> torch.Tensor:
    """Drops the places that `generate` adds to a finished row while others go on."""
    if whole.is_floating_point() or not whole.dim() == single.dim() == 2:
        return whole
    return whole[:, : single.shape[1] + part.width - len(part.tokens)]


def _belongs(part: Part, whole: torch.Tensor, single: torch.Tensor) -> bool:
    """Whether an output is made of its sequences' own values, which a loss is not."""
    if part.is_shared:
        return part.without_other_tokens(whole, single.shape) is not whole
    return whole.shape != single.shape if part.count > 1 else whole.dim() > 0
