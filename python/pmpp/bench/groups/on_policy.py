"""`pmpp.sample`, and a whole step of `examples/on_policy.py`."""

import filecmp
import runpy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, WrongResult, compare
from pmpp.bench.groups.invariance import random_tokens
from pmpp.bench.kernel_case import Function
from pmpp.bench.language_models import SMOLLM
from pmpp.bench.machine import Machine, short_name
from pmpp.bench.targets import Group, Speed
from pmpp.core.geometry import ceil_div

#: The example's defaults, and about the lengths of its prompts.
PROMPTS, GROUP, TOKENS = (35, 44, 37, 47), 8, 128


def _find_example() -> Path | None:
    """It is not installed. The current folder counts only if it is a checkout of this source."""
    for root in *Path(__file__).resolve().parents[4:5], Path.cwd():
        twin = root / "python/pmpp/bench/groups/on_policy.py"
        if twin.is_file() and filecmp.cmp(twin, __file__):
            return example if (example := root / "examples/on_policy.py").is_file() else None
    return None


@dataclass(frozen=True)
class SampleCase(Case):
    rows: int
    vocabulary: int
    dtype: torch.dtype

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"sample {short_name(self.dtype)} {self.rows}x{self.vocabulary}"

    def measure(self, machine: Machine, result: Measurement) -> None:
        logits = machine.random(self.rows, self.vocabulary, dtype=self.dtype)
        seeds = torch.arange(len(logits), device=logits.device)
        ours = partial(pmpp.sample, seeds=seeds, steps=seeds)
        check = partial(compare, expected=ours(logits, backend="torch"), exact=True)
        functions: dict[str, Function] = {
            "auto": ours,
            "eager": lambda x: torch.multinomial(x.softmax(-1, dtype=torch.float32), 1),
        }
        if result.correct({"auto": partial(ours, logits)}, check):
            result.timer, result.seconds = "model", machine.timers.model(functions, logits)


@dataclass(frozen=True)
class StepCase(Case):
    name: str
    packages = ("transformers", "peft")
    compiled = True

    def why_skipped(self, machine: Machine) -> str | None:
        if _find_example() is None:
            return "it needs pmpp's examples, so run it in a checkout"
        return super().why_skipped(machine) if machine.compiled else "it needs the compiler"

    def measure(self, machine: Machine, result: Measurement) -> None:
        trainer_class = runpy.run_path(str(_find_example()))["Trainer"]
        model = SMOLLM.build(machine, num_key_value_heads=ceil_div(machine.size(9), 3))
        prompts = [random_tokens(machine, model, 1, machine.size(n))[0].tolist() for n in PROMPTS]
        sizes = {"width": max(map(len, prompts)), "length": machine.size(TOKENS), "end": None}
        trainer = trainer_class(model, sum, machine.size(GROUP), **sizes)
        step = partial(trainer.step, prompts, 0)

        def check(outcome: Any) -> None:
            gap = float((outcome[1] - 1).abs().max())
            if not gap <= (0 if machine.device == "cuda" else 0.1):
                raise WrongResult(f"an importance ratio differs from 1 by {gap:.2g}")

        if result.correct({"auto": pmpp.batch_invariant()(step)}, check):
            result.timer = "wall"
            result.seconds = machine.timers.wall(
                {"auto": step, "eager": step},
                around=lambda name: pmpp.batch_invariant(name == "auto"),
            )


GROUPS = [
    Group(
        "invariance-sample",
        "pmpp.sample, by rows and vocabulary, against softmax and torch.multinomial",
        [
            SampleCase(rows, vocabulary, dtype)
            for vocabulary, dtype in ((50257, torch.float32), (151936, torch.bfloat16))
            for rows in (1, 32, 256)
        ],
        [Speed("minimum", 1.0, "eager")],
    ),
    Group(
        "invariance-on-policy",
        f"A step of GRPO in the mode: {len(PROMPTS) * GROUP} answers of {TOKENS} tokens from a "
        "compiled sampler, then eager LoRA training, bf16",
        [StepCase(f"{SMOLLM.name}, a step of GRPO")],
        [Speed("minimum", 1.0, "eager")],
    ),
]
