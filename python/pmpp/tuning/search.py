"""The search for one problem's fastest config: shapes, then details, then a second timing."""

import logging
import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from pmpp.core import context
from pmpp.core.card import Card
from pmpp.core.op import Op
from pmpp.core.triton import Config, Kernel
from pmpp.tuning.scratch import Scratch
from pmpp.tuning.space import admitted, changes, prepare, space_of
from pmpp.tuning.timers import Timer

#: A config must take less than this share of its rival's time, since smaller gains are often noise.
MARGIN = 0.98
#: Seconds of timing for each config, in a stage and in the final. Longer ones are less noisy.
_STAGE_BUDGET, _FINAL_BUDGET = 0.012, 0.04
#: Triton's front end holds the GIL, so more compiling threads gain nothing.
_MAX_THREADS = 16


class Outcome(NamedTuple):
    #: None if nothing beat the default.
    config: Config
    default: Config
    #: Seconds per call.
    before: float
    after: float
    timed: int
    #: Configs that failed or changed the result, each with the reason.
    rejected: Mapping[Config, str]


class Search:
    """Runs on the current device, which must be the scratch's."""

    def __init__(self, op: Op, problem: object, card: Card, scratch: Scratch) -> None:
        self._op, self._problem, self._card, self._scratch = op, problem, card, scratch
        self._space = space_of(op)
        self._default = self._space.default(problem, card)
        self._kernels = {self._default: prepare(op, problem, card)}
        self._expected = scratch.result(self._kernels[self._default]).clone()
        self.rejected: dict[Config, str] = {}

    def run(self, timer: Timer) -> Outcome:
        def time(configs: Iterable[Config], budget: float) -> Mapping[Config, float]:
            return timer(self.proven(configs), self._scratch, budget)

        problem, card, default = self._problem, self._card, self._default
        shapes = self._space.shapes(problem, card)
        shape = [*_winners(time([default, *shapes], _STAGE_BUDGET), default), default][0]
        seconds = time([shape, *self._space.details(problem, card, shape)], _STAGE_BUDGET)
        details = _winners(seconds, shape)

        combined = shape
        for config in reversed(details):  # If two set the same field, the faster one's is kept.
            combined = replace(combined, **changes(config, shape))
        finalists = [default, shape, *details[:1], combined]
        if set(finalists) != {default}:
            # The least of many noisy timings is biased low, so the finalists are timed again.
            seconds = time(finalists, _FINAL_BUDGET)
        best = next(iter(_winners(seconds, default)), None)
        before, after = seconds[default], seconds[best or default]
        return Outcome(best, default, before, after, len(self._kernels), self.rejected)

    def proven(self, configs: Iterable[Config]) -> dict[Config, Kernel]:
        """The kernels of those configs that the card holds and that give the default's bits."""
        configs = list(configs)
        fresh = {
            config: prepare(self._op, self._problem, self._card, config)
            for config in admitted(self._op, self._problem, self._card, configs)
            if config not in self._kernels and config not in self.rejected
        }
        if self._scratch.device.type == "cuda":
            _compile(fresh.values(), self._scratch)
        for config, kernel in fresh.items():
            if fault := self._fault(kernel):
                self.rejected[config] = fault
            else:
                self._kernels[config] = kernel
        return {config: self._kernels[config] for config in configs if config in self._kernels}

    def _fault(self, kernel: Kernel) -> str | None:
        try:
            result = self._scratch.result(kernel)
        except torch.OutOfMemoryError:
            raise  # It says nothing about the config.
        except Exception as error:  # Triton's compiler fails with errors of many types.
            return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
        return None if torch.equal(result, self._expected) else "it changes the result"


def _winners(seconds: Mapping[Config, float], rival: Config) -> list[Config]:
    """The configs that clearly beat `rival`, the fastest first."""
    faster = [config for config in seconds if seconds[config] < MARGIN * seconds[rival]]
    return sorted(faster, key=seconds.__getitem__)


def _compile(kernels: Iterable[Kernel], scratch: Scratch) -> None:
    """Makes each kernel's first launch, which compiles it, in parallel."""
    # A launch may hold packed copies of its operands while it compiles.
    room = torch.cuda.mem_get_info(scratch.device)[0] // (4 * scratch.bytes)
    threads = max(min(_MAX_THREADS, len(os.sched_getaffinity(0)), room), 1)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="pmpp-tuning")
    # Triton's compiler saves and restores the warning filters, which threads do out of order.
    with warnings.catch_warnings():
        try:
            list(pool.map(partial(_first_launch, scratch, torch.cuda.current_stream()), kernels))
        finally:
            pool.shutdown(cancel_futures=True)


def _first_launch(scratch: Scratch, stream: torch.cuda.Stream, kernel: Kernel) -> None:
    with torch.cuda.device(stream.device):
        context.bind(stream.device.index)
        torch.cuda.set_stream(stream)
        try:
            scratch.run(kernel)
        except Exception as error:  # `Search` repeats the launch alone, and rejects it then.
            logging.getLogger("pmpp").debug("pmpp: a config failed to compile: %r", error)
