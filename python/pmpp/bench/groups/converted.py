"""Whole models after `pmpp.nn.convert`, against the same models as they were."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, WrongResult, compare_norm
from pmpp.bench.language_models import LLAMA, QWEN_MOE, Shape
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

BF16 = torch.bfloat16
#: The relative error of the first layer's gradient, which has passed through every product.
_GRADIENT_TOLERANCE = 0.15
#: The relative error of the median token's logits. Rounding sends a few tokens to another expert.
_TOLERANCE = 0.1
NEW_TOKENS = 12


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
