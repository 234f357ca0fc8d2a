"""Models that are compiled whole, in the mode and on plain torch."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare_norm
from pmpp.bench.groups.invariance import (
    TOLERANCE,
    Work,
    left_padding,
    prefill,
    random_tokens,
    train,
)
from pmpp.bench.language_models import LLAMA, QWEN3, Shape
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed, mean_and_floor
from pmpp.bench.timing import GRAPH_CALLS

CACHE_LENGTH, FILLED = 1024, 700


def _always(*_: object) -> bool:
    return True


#: What each contender runs in. "spared" is compiled torch without `transformers`' copy of the keys
#: and values for each query head, which it makes whenever there is a mask.
_AROUND: dict[str, Callable[[], Any]] = {
    "auto": pmpp.batch_invariant,
    "compiled": contextlib.nullcontext,
    "spared": partial(
        mock.patch, "transformers.integrations.sdpa_attention.use_gqa_in_sdpa", _always
    ),
}


def _as(name: str, work: Work) -> torch.Tensor:
    with _AROUND[name]():
        return work()


@dataclass(frozen=True)
class ModelCase(Case):
    name: str
    shape: Shape
    batch: int
    #: Gives the steps of the work. Several are timed in a CUDA graph, and one by the clock.
    steps: Callable[[Machine, Any, int], Sequence[Work]]
    peers: tuple[str, ...] = ("compiled",)
    packages = ("transformers",)
    compiled = True

    def why_skipped(self, machine: Machine) -> str | None:
        return super().why_skipped(machine) if machine.compiled else "it needs the compiler"

    def prepare(self, machine: Machine) -> Sequence[Work]:
        model = self.shape.build(machine).eval()
        model.forward = machine.compile(model.forward)
        return self.steps(machine, model, machine.size(self.batch))

    def measure(self, machine: Machine, result: Measurement) -> None:
        steps = self.prepare(machine)
        first = {name: partial(_as, name, steps[0]) for name in (*self.peers, "auto")}
        check = partial(compare_norm, expected=first[self.peers[0]](), tolerance=TOLERANCE)
        names = result.correct(first, check)
        if len(steps) > 1:
            calls = {name: [partial(_as, name, step) for step in steps] for name in names}
            result.timer, result.seconds = "graph", machine.timers.graph(calls)
        else:
            same = dict.fromkeys(names, steps[0])
            result.timer = "wall"
            result.seconds = machine.timers.wall(same, around=lambda name: _AROUND[name]())


@dataclass(frozen=True)
class CompileCase(ModelCase):
    def measure(self, machine: Machine, result: Measurement) -> None:
        step, result.timer = self.prepare(machine)[0], "wall"
        machine.compile(lambda x: x + 1)(machine.random(8, dtype=torch.float32))  # For its imports.
        with mock.patch.object(torch.compiler.config, "force_disable_caches", True):
            for name in "auto", "compiled":
                start = time.perf_counter()
                _as(name, step)
                result.seconds[name] = time.perf_counter() - start


def _decode(machine: Machine, model: Any, batch: int) -> list[Work]:
    """The steps write the last of the filled places in a static cache, one each."""
    from transformers import StaticCache

    config, (length, filled) = model.config, (machine.size(n) for n in (CACHE_LENGTH, FILLED))
    length += GRAPH_CALLS * (length < GRAPH_CALLS + filled)
    cache = StaticCache(config=config, max_cache_len=length)
    sizes = [batch, config.num_key_value_heads, filled, config.head_dim]
    for index in range(config.num_hidden_layers):
        cache.update(*(machine.values(sizes, model.dtype) for _ in "kv"), index)
    mask = torch.nn.functional.pad(left_padding(machine, batch, filled), (0, length - filled))
    inputs = {
        "input_ids": random_tokens(machine, model, batch, 1),
        "position_ids": mask.sum(1, keepdim=True) - 1,
        "attention_mask": mask[:, None, None],
    }

    @torch.no_grad()
    def step() -> torch.Tensor:
        return model(**inputs, past_key_values=cache).logits

    def rewind_and_step() -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(max(filled - GRAPH_CALLS, 0))
        return step()

    return [rewind_and_step, *[step] * (GRAPH_CALLS - 1)]


def _decode_case(shape: Shape, batch: int) -> ModelCase:
    peers = ("spared", "compiled") if batch == 32 else ("spared",)
    return ModelCase(f"{shape.name}, compiled decode, batch {batch}", shape, batch, _decode, peers)


_DECODES = [_decode_case(shape, batch) for shape in (LLAMA, QWEN3) for batch in (1, 8, 32)]
_STEP = f"A compiled step in the mode, bf16, in a CUDA graph; {FILLED} of {CACHE_LENGTH} cached"

GROUPS = [
    Group("invariance-decode", _STEP, _DECODES, mean_and_floor(1.2, 1.1, "spared")),
    Group(
        "invariance-decode-stock",
        "The same at batch 32, against compiled torch with transformers as it is",
        [case for case in _DECODES if "compiled" in case.peers],
        [Speed("minimum", 2.5, "compiled")],
    ),
    Group(
        "invariance-compiled-prefill",
        "Compiled prefill of 4x2048 tokens in the mode, bf16",
        [
            ModelCase(f"{shape.name}, compiled prefill", shape, 4, lambda *each: [prefill(*each)])
            for shape in (LLAMA, QWEN3)
        ],
        [Speed("minimum", 1.05, "compiled")],
    ),
    Group(
        "invariance-compiled-training",
        "Compiled forward and backward of 4x1024 tokens in the mode, bf16",
        [ModelCase(f"{LLAMA.name}, compiled training", LLAMA, 4, lambda *each: [train(*each)])],
        [Speed("minimum", 1.0, "compiled")],
    ),
    Group(
        "invariance-compile-time",
        "The time to compile a decode step in the mode, with no cache",
        [CompileCase(f"{LLAMA.name}, time to compile", LLAMA, 1, _decode)],
        [Speed("minimum", round(1 / 1.5, 3), "compiled")],
    ),
]
