"""A training step of whole models from transformers, before and after `pmpp.nn.convert`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, WrongResult, compare_norm
from pmpp.bench.language_models import LLAMA
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

BF16 = torch.bfloat16
#: The relative error of the first layer's gradient, which has passed through every product.
_GRADIENT_TOLERANCE = 0.15


@dataclass(frozen=True)
class TrainingCase(Case):
    name: str
    build: Callable[[Machine], Any]
    #: Sequences of 1024 tokens.
    batch: int
    autocast: bool = False
    packages: tuple[str, ...] = ("transformers",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        with torch.device(machine.device):
            original = self.build(machine)
            shape = machine.size(self.batch), machine.size(1024)
            tokens = torch.randint(original.config.vocab_size, shape)

        def backward(model: torch.nn.Module) -> torch.Tensor:
            with torch.autocast(machine.device, BF16, enabled=self.autocast):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            return loss.detach()

        def step(model: torch.nn.Module) -> None:
            backward(model)
            model.zero_grad()

        def outcome(model: torch.nn.Module) -> tuple[float, torch.Tensor]:
            torch.manual_seed(0)  # The same dropout for both.
            loss = backward(model).item()
            gradients = (each.grad for each in model.parameters() if each.grad is not None)
            first = next(each for each in gradients if each.any()).float()
            model.zero_grad()
            return loss, first

        models = {"auto": pmpp.nn.convert(copy.deepcopy(original)), "eager": original}
        check = partial(_check, expected=outcome(original))
        correct = result.correct({"auto": partial(outcome, models["auto"])}, check)
        del check
        calls = {name: partial(step, models[name]) for name in (*correct, "eager")}
        result.extra_bytes = {name: machine.extra_bytes(call) for name, call in calls.items()}
        result.allowed_bytes = int(1.1 * result.extra_bytes["eager"])
        result.timer, result.seconds = "wall", machine.timers.wall(calls)


def _check(actual: tuple[float, torch.Tensor], expected: tuple[float, torch.Tensor]) -> None:
    if not abs(actual[0] - expected[0]) <= 2**-8 * expected[0]:
        raise WrongResult(f"the loss is {actual[0]}, and {expected[0]} in eager torch")
    compare_norm(actual[1], expected[1], _GRADIENT_TOLERANCE)


def _gpt2(machine: Machine) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
    config = GPT2Config(use_cache=False, **{k: machine.size(v) for k, v in sizes.items()})
    return GPT2LMHeadModel(config).to(BF16)


_llama = partial(LLAMA.build, use_cache=False)


def _llama_with_lora(machine: Machine) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(_llama(machine), LoraConfig(r=16, target_modules="all-linear"))


_LLAMA = f"{LLAMA.name}, "

GROUPS = [
    Group(
        "model-llama",
        "Forward and backward of 4x1024 tokens after pmpp.nn.convert, against the original model",
        [
            TrainingCase(_LLAMA + "bf16", _llama, 4),
            TrainingCase(_LLAMA + "autocast", partial(_llama, dtype=torch.float32), 4, True),
            TrainingCase(_LLAMA + "LoRA", _llama_with_lora, 4, packages=("transformers", "peft")),
        ],
        [Speed("minimum", 1.0, "eager")],
    ),
    Group(
        "model-gpt2",
        "bf16 on 8x1024 tokens after pmpp.nn.convert, against the original model",
        [TrainingCase("GPT-2 small, forward and backward", _gpt2, 8)],
        [Speed("minimum", 1.25, "eager"), Memory("110% of eager's peak")],
    ),
]
