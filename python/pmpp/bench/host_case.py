"""A case that times what a call costs the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.machine import Machine

Call = Callable[[], torch.Tensor]
#: Small enough that the GPU is done before the next launch.
SIDE = 64


@dataclass(frozen=True)
class HostCase(Case):
    """A call of one back end, exactly as a user writes it."""

    name: str
    #: Our call, the peer's call, and what ours must return.
    setup: Callable[[Machine], tuple[Call, Call, torch.Tensor]]
    backends: tuple[str, ...] = ("auto",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        ours, peer, expected = self.setup(machine)
        ours().fill_(torch.nan)  # So that the check sees the warm path, which is the one timed.
        calls = result.correct({self.backends[0]: ours}, partial(compare, expected=expected))
        result.timer, result.seconds = "host", machine.timers.host({**calls, "eager": peer}, 0.08)


def squares(machine: Machine, count: int) -> list[torch.Tensor]:
    return [machine.random(SIDE, SIDE, dtype=torch.float16) for _ in range(count)]
