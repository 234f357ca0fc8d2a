"""A case that times one op on the GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch

from pmpp.bench import timing
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.machine import OURS, Machine

#: Below this, the 4 µs that events add would hide real differences.
SHORT_SECONDS = 60e-6
#: For each contender: about twenty samples of a short call.
_BUDGET_SECONDS = 0.025

Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class KernelCase(Case):
    """Every contender takes the same operands and allocates its result."""

    #: Starts with the op's name.
    name: str
    operands: Callable[[Machine], Sequence[torch.Tensor]]
    #: Also takes `backend` and `out`.
    ours: Function
    #: The same in plain torch: the eager peer, the compiled peer and the oracle.
    expression: Function
    #: More peers by name. Called late, since it may import a library.
    other_peers: Callable[[], Mapping[str, Function]] = field(default=dict)
    exact: bool = False
    #: None for work that memory bounds.
    flops: int | None = None
    #: What a call with `out=` may allocate.
    allowed_bytes: int = 0
    #: The usual size of a result's elements, if all of them may be far smaller by chance.
    scale: float = 0
    #: With None the cold timer runs first, and the model timer follows if the call is short.
    timer: Literal["cold", "model"] | None = None
    #: Whether compiled torch is a peer, which costs about a second.
    compiled: bool = True
    backends: tuple[str, ...] = OURS
    #: Whether to check a call with `out=` too, and its memory.
    has_out: bool = True
    #: For a case among hundreds. It takes the fewest samples.
    is_brief: bool = False

    def brief(self) -> "KernelCase":
        """Only "auto" against eager torch, in a few milliseconds."""
        return replace(self, compiled=False, backends=("auto",), has_out=False, is_brief=True)

    def measure(self, machine: Machine, result: Measurement) -> None:
        operands = self.operands(machine)
        expected = self.expression(*operands)
        check = partial(compare, expected=expected, exact=self.exact, scale=self.scale)
        moved = sum(tensor.nbytes for tensor in (*operands, expected))
        result.bytes_moved, result.flops = moved, self.flops

        functions = self.contenders(machine)
        # If the back end that "auto" runs is timed anyway, "auto" reuses that time.
        behind_auto = machine.behind_auto(self.name.split()[0]) if "auto" in functions else ""
        calls = result.correct({n: partial(f, *operands) for n, f in functions.items()}, check)
        for name in [name for name in calls if name in OURS and self.has_out]:
            with result.attempt(name):
                # It starts as NaN, since fresh memory may hold the last contender's answer.
                out = torch.full_like(expected, torch.nan if expected.is_floating_point() else 0)
                extra = machine.extra_bytes(partial(calls[name], out=out))
                check(out)
                result.extra_bytes[name], result.allowed_bytes = extra, self.allowed_bytes
        functions = {name: functions[name] for name in calls if name not in result.errors}
        shared = functions.pop("auto", None) if behind_auto in functions else None
        del expected, check
        self._time(functions, operands, machine, result)
        for seconds in result.seconds, result.cold_seconds:
            if shared and seconds:
                seconds["auto"] = seconds[behind_auto]

    def contenders(self, machine: Machine) -> dict[str, Function]:
        functions: dict[str, Function] = {
            name: partial(self.ours, backend=name)
            for name in machine.backends
            if name in self.backends
        }
        functions["eager"] = self.expression
        if machine.compiled and self.compiled:
            functions["compiled"] = machine.compile(self.expression)
        return {**functions, **self.other_peers()}

    def _time(
        self,
        functions: Mapping[str, Function],
        operands: Sequence[torch.Tensor],
        machine: Machine,
        result: Measurement,
    ) -> None:
        timers, budget = machine.timers, 0 if self.is_brief else _BUDGET_SECONDS
        if self.timer != "model":
            calls = {name: partial(each, *operands) for name, each in functions.items()}
            # One eager call is launched well within a fifth of the usual head start.
            head_start = timing.HEAD_START_CYCLES // (5 if self.is_brief else 1)
            longer = 2 * budget if self.timer == "cold" else budget
            result.timer, result.seconds = "cold", timers.cold(calls, longer, head_start)
            if self.timer == "cold" or (result.best_peer() or 0) >= SHORT_SECONDS:
                return
        result.timer, result.cold_seconds, result.seconds = "model", result.seconds, {}
        result.seconds = timers.model(functions, *operands, budget=budget / 2)
