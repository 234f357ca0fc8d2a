"""Times rival kernels on the GPU, with the benchmark's timers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from pmpp.bench import timing
from pmpp.core.triton import Config, Kernel
from pmpp.tuning.scratch import Scratch

#: `timer(kernels, scratch, budget)` gives seconds per call, after about `budget` seconds on each.
Timer = Callable[[Mapping[Config, Kernel], Scratch, float], Mapping[Config, float]]

#: Below this, the gaps between launches would hide a difference between kernels.
_SHORT_SECONDS = 60e-6
#: A burst is long enough to outweigh what the flush leaves in L2, and short enough that the host
#: has queued all of it before the GPU starts.
_BURST_SECONDS, _MAX_BURST = 500e-6, 8


def in_bursts(
    kernels: Mapping[Config, Kernel], scratch: Scratch, budget: float
) -> dict[Config, float]:
    """Captures nothing, so it is safe in a user's process: a capture fails other threads' calls."""
    length = min(max(round(_BURST_SECONDS / _estimate(kernels, scratch)), 1), _MAX_BURST)
    sets = _rotation(scratch, length)
    turns = [sets[index % len(sets)] for index in range(length)]
    bursts = {config: partial(_run, kernel, turns) for config, kernel in kernels.items()}
    return {config: seconds / length for config, seconds in timing.cold(bursts, budget).items()}


def in_graphs(
    kernels: Mapping[Config, Kernel], scratch: Scratch, budget: float
) -> dict[Config, float]:
    """More precise on short calls. It captures graphs, so only `pmpp tune` uses it."""
    if _estimate(kernels, scratch) > _SHORT_SECONDS:
        return in_bursts(kernels, scratch, budget)
    sets = _rotation(scratch, timing.GRAPH_CALLS)
    calls = {
        config: [partial(each.run, kernel) for each in sets] for config, kernel in kernels.items()
    }
    return timing.graph(calls, budget)


def _estimate(kernels: Mapping[Config, Kernel], scratch: Scratch) -> float:
    return timing.cold({None: partial(scratch.run, next(iter(kernels.values())))}, 0)[None]


def _rotation(scratch: Scratch, most: int) -> list[Scratch]:
    return [
        scratch,
        *(scratch.another() for _ in range(1, min(timing.rotation(scratch.bytes), most))),
    ]


def _run(kernel: Kernel, turns: Sequence[Scratch]) -> None:
    for each in turns:
        each.run(kernel)
