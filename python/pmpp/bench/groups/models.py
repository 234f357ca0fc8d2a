"""The ops inside models: a converted GPT-2, a compiled MLP block, and `pmpp.replay`."""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import pmpp
from pmpp.bench.case import Measurement, WrongResult, compare
from pmpp.bench.host_case import Call, HostCase, squares
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Gpt2Case:
    name: str = "GPT-2 small, forward and backward"

    def measure(self, machine: Machine, result: Measurement) -> None:
        if result.skip_without_auto(machine):
            return
        if not importlib.util.find_spec("transformers"):
            result.skipped = "it needs `pip install transformers`"
            return
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
        config = GPT2Config(use_cache=False, **{k: machine.size(v) for k, v in sizes.items()})
        with torch.device(machine.device):
            original = GPT2LMHeadModel(config).to(BF16)
            tokens = torch.randint(config.vocab_size, (machine.size(8), machine.size(1024)))

        def step(model: torch.nn.Module) -> torch.Tensor:
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            model.zero_grad()
            return loss.detach()

        def seeded(model: torch.nn.Module) -> torch.Tensor:
            torch.manual_seed(0)  # The same dropout for both.
            return step(model)

        expected = seeded(original).item()

        def check(loss: torch.Tensor) -> None:
            if not abs(loss.item() - expected) <= 2**-8 * expected:
                raise WrongResult(f"the loss is {loss.item()}, and {expected} in eager torch")

        models = {"auto": pmpp.nn.convert(copy.deepcopy(original)), "eager": original}
        correct = result.correct({n: partial(seeded, each) for n, each in models.items()}, check)
        calls = {name: partial(step, models[name]) for name in correct}
        result.extra_bytes = {name: machine.extra_bytes(call) for name, call in calls.items()}
        result.allowed_bytes = int(1.1 * result.extra_bytes["eager"])
        result.timer, result.seconds = "wall", machine.timers.wall(calls)


@dataclass(frozen=True)
class MlpCase:
    name: str
    backward: bool

    def measure(self, machine: Machine, result: Measurement) -> None:
        if result.skip_without_auto(machine):
            return
        width, hidden = machine.size(4096), machine.size(14336)
        with torch.device(machine.device):
            original = torch.nn.Sequential(
                torch.nn.Linear(width, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, width)
            ).to(BF16)
            ours = torch.nn.Sequential(
                pmpp.nn.Linear(width, hidden, activation="gelu"),
                torch.nn.Identity(),
                pmpp.nn.Linear(hidden, width),
            ).to(BF16)
        ours.load_state_dict(original.state_dict())
        tokens = machine.random(4096, 4096, dtype=BF16).requires_grad_(self.backward)
        gradient = torch.randn_like(tokens)

        def step(block: torch.nn.Module) -> Sequence[torch.Tensor]:
            with torch.set_grad_enabled(self.backward):
                output = block(tokens)
            if not self.backward:
                return [output]
            leaves = [tokens, *block.parameters()]
            return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]

        expected = step(original)

        def check(actual: Sequence[torch.Tensor]) -> None:
            for pair in zip(actual, expected, strict=True):
                compare(*pair)

        blocks = {"auto": machine.compile(ours), "eager": original}
        if machine.compiled:
            blocks["compiled"] = machine.compile(original)
        calls = result.correct({name: partial(step, each) for name, each in blocks.items()}, check)
        result.flops = 4 * tokens.numel() * hidden * (3 if self.backward else 1)
        result.timer, result.seconds = "cold", machine.timers.cold(calls, 0.15)


def _ten_adds(add: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Adds with `out=` are the calls that eager torch makes fastest."""

    def chain(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        for _ in range(10):
            a = add(a, b, out=c)
        return c

    return chain


def _replayed(machine: Machine) -> tuple[Call, Call, torch.Tensor]:
    a, b, c = squares(machine, 3)
    ours, peer = pmpp.replay(_ten_adds(pmpp.vadd)), _ten_adds(torch.add)
    return lambda: ours(a, b, c), lambda: peer(a, b, c), peer(a, b, torch.empty_like(c))


GROUPS = [
    Group(
        "model-mlp",
        "A compiled MLP block, 4096 to 14336 to 4096, bf16, 4096 tokens",
        [MlpCase("MLP forward", False), MlpCase("MLP forward and backward", True)],
        [Speed("minimum", 1.0, "compiled")],
    ),
    Group(
        "model-gpt2",
        "Eager GPT-2 after pmpp.nn.convert, bf16, 8x1024 tokens",
        [Gpt2Case()],
        [Speed("minimum", 1.25, "eager"), Memory("110% of eager's peak")],
    ),
    Group(
        "model-replay",
        "Launch-bound code under pmpp.replay",
        [HostCase("ten chained 64x64 adds", _replayed)],
        [Speed("minimum", 3, "eager")],
    ),
]
