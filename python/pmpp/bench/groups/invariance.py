"""Whole models in `pmpp.batch_invariant`, against the same models on plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare_norm
from pmpp.bench.language_models import LLAMA, QWEN, Shape
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

PROMPT, NEW_TOKENS, CACHE_LENGTH = 64, 12, 512
#: The relative error of a result that has passed through every layer in bf16.
_TOLERANCE = 0.15

#: Gives a tensor by which the work is checked.
Work = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class ModeCase(Case):
    name: str
    shape: Shape
    batch: int
    work: Callable[[Machine, Any, int], Work]
    packages = ("transformers",)
    peer = "eager"

    def measure(self, machine: Machine, result: Measurement) -> None:
        work = self.work(machine, self.shape.build(machine).eval(), machine.size(self.batch))
        calls = {"auto": pmpp.batch_invariant()(work), self.peer: work}
        check = partial(compare_norm, expected=work(), tolerance=_TOLERANCE)
        if result.correct({"auto": calls["auto"]}, check):
            del check
            result.extra_bytes = {name: machine.extra_bytes(call) for name, call in calls.items()}
            result.allowed_bytes = int(1.1 * result.extra_bytes[self.peer])
            result.timer, result.seconds = self.time(machine, work)

    def time(self, machine: Machine, work: Work) -> tuple[str, dict[str, float]]:
        calls = {"auto": work, self.peer: work}
        return "wall", machine.timers.wall(
            calls, around=lambda name: pmpp.batch_invariant(name == "auto")
        )


@dataclass(frozen=True)
class CompiledCase(ModeCase):
    compiled = True
    peer = "compiled"

    def why_skipped(self, machine: Machine) -> str | None:
        return super().why_skipped(machine) if machine.compiled else "it needs the compiler"

    def time(self, machine: Machine, work: Work) -> tuple[str, dict[str, float]]:
        calls = {"auto": [pmpp.batch_invariant()(work)], self.peer: [work]}
        return "graph", machine.timers.graph(calls)


def _tokens(machine: Machine, model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=machine.device)


def _left_padding(machine: Machine, batch: int, length: int) -> torch.Tensor:
    """True at tokens. The first row is full, and the last is about half as long."""
    starts = torch.arange(batch, device=machine.device) * length // (2 * batch)
    return torch.arange(length, device=machine.device) >= starts[:, None]


def _generate(machine: Machine, model: Any, batch: int) -> Work:
    length = machine.size(PROMPT)
    generate = partial(
        model.generate,
        _tokens(machine, model, batch, length),
        attention_mask=_left_padding(machine, batch, length).long(),
        max_new_tokens=machine.size(NEW_TOKENS),
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return lambda: generate().logits[0]


def _prefill(machine: Machine, model: Any, batch: int) -> Work:
    tokens = _tokens(machine, model, batch, machine.size(2048))
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1).logits)


def _train(machine: Machine, model: Any, batch: int) -> Work:
    tokens = _tokens(machine, model.train(), batch, machine.size(1024))

    def step() -> torch.Tensor:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        gradient = model.model.layers[0].mlp.up_proj.weight.grad
        model.zero_grad()
        return gradient

    return step


class _LayerCache:
    """One layer's static cache, in which every step writes the last slot."""

    def __init__(self, keys: torch.Tensor, slot: torch.Tensor) -> None:
        self.keys, self.values, self.slot = keys, torch.randn_like(keys), slot

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return (
            self.keys.index_copy_(2, self.slot, keys),
            self.values.index_copy_(2, self.slot, values),
        )


def _decode(machine: Machine, model: Any, batch: int) -> Work:
    """All layers share one compiled graph: compiling the model whole would take minutes."""
    body, config, length = model.model, model.config, machine.size(CACHE_LENGTH)
    tokens, mask = _tokens(machine, model, batch, 1), _left_padding(machine, batch, length)
    positions, mask = mask.sum(1, keepdim=True) - 1, mask[:, None, None]
    sizes = [batch, config.num_key_value_heads, length, config.head_dim]
    slot = torch.tensor([length - 1], device=machine.device)
    caches = [_LayerCache(machine.values(sizes, model.dtype), slot) for _ in body.layers]
    for layer in body.layers:
        layer.self_attn.layer_idx = 0

    @machine.compile
    def first() -> Any:
        hidden = body.embed_tokens(tokens)
        return hidden, body.rotary_emb(hidden, positions)

    @machine.compile
    def middle(layer: Any, cache: _LayerCache, hidden: torch.Tensor, angles: Any) -> Any:
        return layer(hidden, attention_mask=mask, past_key_values=cache, position_embeddings=angles)

    last = machine.compile(lambda hidden: model.lm_head(body.norm(hidden)))

    @torch.no_grad()
    def step() -> torch.Tensor:
        hidden, angles = first()
        for layer, cache in zip(body.layers, caches, strict=True):
            hidden = middle(layer, cache, hidden, angles)
        return last(hidden)

    return step


_SERVED = [(shape, batch) for shape in (LLAMA, QWEN) for batch in (1, 32)]
_MEMORY = Memory("110% of plain torch's peak")

GROUPS = [
    Group(
        "invariance-generate",
        f"Eager generate in the mode: {NEW_TOKENS} tokens after up to {PROMPT}, padded, bf16",
        [ModeCase(f"{s.name}, generate, batch {n}", s, n, _generate) for s, n in _SERVED],
        [Speed("minimum", 1.0, "eager"), _MEMORY],
    ),
    Group(
        "invariance-decode",
        f"A compiled step in the mode, in a CUDA graph: a static cache of {CACHE_LENGTH}, bf16",
        [CompiledCase(f"{s.name}, decode, batch {n}", s, n, _decode) for s, n in _SERVED],
        [Speed("minimum", 0.95, "compiled")],
    ),
    Group(
        "invariance-prefill",
        "Prefill of 4x2048 tokens in the mode, bf16",
        [ModeCase(f"{shape.name}, prefill", shape, 4, _prefill) for shape in (LLAMA, QWEN)],
        [Speed("minimum", 0.95, "eager"), _MEMORY],
    ),
    Group(
        "invariance-training",
        "Forward and backward of 4x1024 tokens in the mode, bf16",
        [ModeCase(f"{LLAMA.name}, training", LLAMA, 4, _train)],
        [Speed("minimum", 0.93, "eager"), _MEMORY],
    ),
]
