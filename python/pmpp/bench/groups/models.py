"""The ops inside models: a compiled MLP block, and `pmpp.replay`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.host_case import Call, HostCase, squares
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed

BF16 = torch.bfloat16


@dataclass(frozen=True)
class MlpCase(Case):
    name: str
    backward: bool
    compiled = True

    def measure(self, machine: Machine, result: Measurement) -> None:
        width, hidden = machine.size(4096), machine.size(14336)
        with torch.device(machine.device):
            original = torch.nn.Sequential(
                torch.nn.Linear(width, hidden), torch.nn.GELU(), torch.nn.Linear(hidden, width)
            ).to(BF16)
            ours = torch.nn.Sequential(
                pmpp.nn.LinearActivation(width, hidden, activation="gelu"),
                torch.nn.Identity(),
                pmpp.nn.Linear(hidden, width),
            ).to(BF16)
        weights = zip(ours.state_dict(), original.state_dict().values(), strict=True)
        ours.load_state_dict(dict(weights))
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
        "A compiled MLP block, 4096 to 14336 to 4096, bf16, 4096 tokens, against torch's layers",
        [MlpCase("MLP forward", False), MlpCase("MLP forward and backward", True)],
        [Speed("minimum", 1.0, "compiled")],
    ),
    Group(
        "model-replay",
        "Launch-bound code under pmpp.replay, against eager torch",
        [HostCase("ten chained 64x64 adds", _replayed)],
        [Speed("minimum", 3, "eager")],
    ),
]
