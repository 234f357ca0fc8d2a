"""Whole models in `pmpp.batch_invariant`, against the same models on plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare_norm
from pmpp.bench.language_models import LLAMA, QWEN
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

PROMPT, NEW_TOKENS = 64, 12
#: The relative error of a result that has passed through every layer in bf16.
TOLERANCE = 0.15

#: Gives a tensor by which the work is checked.
Work = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class ModeCase(Case):
    name: str
    #: A `Shape`, or anything else that builds a model.
    shape: Any
    batch: int
    work: Callable[[Machine, Any, int], Work]
    packages = ("transformers",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        work = self.work(machine, self.shape.build(machine).eval(), machine.size(self.batch))
        calls = {"auto": pmpp.batch_invariant()(work), "eager": work}
        check = partial(compare_norm, expected=work(), tolerance=TOLERANCE)
        if result.correct({"auto": calls["auto"]}, check):
            del check
            result.extra_bytes = {name: machine.extra_bytes(call) for name, call in calls.items()}
            result.allowed_bytes = int(1.1 * result.extra_bytes["eager"])
            result.timer = "wall"
            result.seconds = machine.timers.wall(
                dict.fromkeys(calls, work), around=lambda name: pmpp.batch_invariant(name == "auto")
            )


def random_tokens(machine: Machine, model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=machine.device)


def left_padding(machine: Machine, batch: int, length: int) -> torch.Tensor:
    """True at tokens. The first row is full, and the last is about half as long."""
    starts = torch.arange(batch, device=machine.device) * length // (2 * batch)
    return torch.arange(length, device=machine.device) >= starts[:, None]


def generate(machine: Machine, model: Any, batch: int) -> Work:
    length = machine.size(PROMPT)
    run = partial(
        model.generate,
        random_tokens(machine, model, batch, length),
        attention_mask=left_padding(machine, batch, length).long(),
        max_new_tokens=machine.size(NEW_TOKENS),
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return lambda: run().logits[0]


def prefill(machine: Machine, model: Any, batch: int) -> Work:
    tokens = random_tokens(machine, model, batch, machine.size(2048))
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1).logits)


def train(machine: Machine, model: Any, batch: int) -> Work:
    tokens = random_tokens(machine, model.train(), batch, machine.size(1024))

    def step() -> torch.Tensor:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        gradient = model.model.layers[0].mlp.up_proj.weight.grad
        model.zero_grad()
        return gradient

    return step


_SERVED = [(shape, batch) for shape in (LLAMA, QWEN) for batch in (1, 32)]
_MEMORY = Memory("110% of plain torch's peak")

GROUPS = [
    Group(
        "invariance-generate",
        f"Eager generate in the mode: {NEW_TOKENS} tokens after up to {PROMPT}, padded, bf16",
        [ModeCase(f"{s.name}, generate, batch {n}", s, n, generate) for s, n in _SERVED],
        [Speed("minimum", 1.0, "eager"), _MEMORY],
    ),
    Group(
        "invariance-prefill",
        "Prefill of 4x2048 tokens in the mode, bf16",
        [ModeCase(f"{shape.name}, prefill", shape, 4, prefill) for shape in (LLAMA, QWEN)],
        [Speed("minimum", 0.95, "eager"), _MEMORY],
    ),
    Group(
        "invariance-training",
        "Forward and backward of 4x1024 tokens in the mode, bf16",
        [ModeCase(f"{LLAMA.name}, training", LLAMA, 4, train)],
        [Speed("minimum", 0.93, "eager"), _MEMORY],
    ),
]
