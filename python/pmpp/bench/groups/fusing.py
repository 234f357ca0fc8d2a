"""Whole models after `pmpp.nn.convert(model, fuse=True)`, against the same models as they were."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare_norm
from pmpp.bench.language_models import LLAMA, QWEN_MOE, Shape
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

NEW_TOKENS = 12
#: The relative error of the median token's logits. Rounding sends a few tokens to another expert.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class FusedCase(Case):
    name: str
    shape: Shape
    #: The batch and the length.
    tokens: tuple[int, int]
    work: Callable[[Any, torch.Tensor], object]
    packages = ("transformers",)

    @torch.no_grad()
    def measure(self, machine: Machine, result: Measurement) -> None:
        model = self.shape.build(machine).eval()
        shared = {id(each): each for each in model.parameters()}
        fused = pmpp.nn.convert(copy.deepcopy(model, shared), fuse=True)
        sizes = [*map(machine.size, self.tokens)]
        tokens = torch.randint(model.config.vocab_size, sizes, device=machine.device)

        check = partial(compare_norm, expected=_logits(model, tokens), tolerance=_TOLERANCE, dim=-1)
        if result.correct({"auto": partial(_logits, fused, tokens)}, check):
            models = {"auto": fused, "eager": model}
            calls = {name: partial(self.work, each, tokens) for name, each in models.items()}
            result.timer, result.seconds = "wall", machine.timers.wall(calls)
            result.extra_bytes = {name: machine.extra_bytes(call) for name, call in calls.items()}
            result.allowed_bytes = result.extra_bytes["eager"] - 1


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, logits_to_keep=32).logits


def _prefill(model: Any, tokens: torch.Tensor) -> object:
    """As in `generate`, only the last token's logits are computed."""
    return model(tokens, logits_to_keep=1)


def _generate(model: Any, tokens: torch.Tensor) -> object:
    mask = torch.ones_like(tokens)
    return model.generate(tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0)


GROUPS = [
    Group(
        "experts-llama",
        f"{LLAMA.name} with fuse=True, bf16, eager",
        [FusedCase("fused Llama, prefill of 4x2048", LLAMA, (4, 2048), _prefill)],
        [Speed("minimum", 1.05, "eager"), Memory("less than the unconverted model's peak")],
    ),
    Group(
        "experts-qwen",
        f"Four layers of {QWEN_MOE.name} with fuse=True, bf16, eager",
        [
            FusedCase("fused Qwen3-MoE, prefill of 4096", QWEN_MOE, (1, 4096), _prefill),
            FusedCase("fused Qwen3-MoE, generate at batch 16", QWEN_MOE, (16, 32), _generate),
        ],
        [Speed("minimum", 1.1, "eager")],
    ),
]
