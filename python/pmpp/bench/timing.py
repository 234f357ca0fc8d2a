"""Ways to time rival calls against each other. All return median seconds per call.

Contenders take turns, in an order that changes every round, so that clock drift and the heat
left by a neighbour fall on all alike. `budget` is roughly the seconds spent on each contender.
"""

import contextlib
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from pmpp.core.geometry import ceil_div
from pmpp.torch_private.measuring import spin

Name = TypeVar("Name")
Call = Callable[[], object]
#: Given a contender's name, the context that it runs in. Entering and leaving it are not timed.
Around = Callable[[Any], contextlib.AbstractContextManager[Any]]

#: Several times the L2 of any card, so that filling it evicts every operand.
FLUSH_BYTES = 256 << 20
#: About 1 ms. Shorter lets the host's launch delay into the reading; longer only wastes time.
HEAD_START_CYCLES = 2_000_000
#: Enough calls to hide the launch of the graph itself.
GRAPH_CALLS = 20
#: The same for the model timer, whose calls come with a second kernel each.
MODEL_CALLS = 16
#: Copies of an operand start at the same offset from a multiple of this many bytes.
_ALIGNMENT = 512
#: Unused memory that may stay cached from one timing to the next.
_CACHED_BYTES = 3 << 30
#: Few enough that the launch queue never fills and blocks the host.
HOST_CALLS = 200
#: With several calls in a row, most find the CPU's caches warm from their own contender.
CPU_CALLS = 3
#: The samples of one contender. Fewer give a noisy median, and more waste time.
MIN_ROUNDS, MAX_ROUNDS = 7, 101
#: Reduces a contender's samples to one time. On a GPU that others use, `min` is the better choice.
SUMMARY: Callable[[list[float]], float] = statistics.median


def model(
    functions: Mapping[Name, Callable[..., object]], *operands: torch.Tensor, budget: float = 0.0
) -> dict[Name, float]:
    """GPU time of `function(*operands)` where a model would call it, for calls of any length.

    In a replayed graph, a torch kernel writes the first operand before each call, as a norm
    would, and its time counts for every contender. The other operands are the weights: they
    rotate among copies, and never come from L2. No operand is changed.

        timing.model({"pmpp": pmpp.matmul, "torch": torch.matmul}, x, weight.T)
    """
    release()
    first, *weights = (operand.detach() for operand in operands)
    x = _copy(first)
    written, source = _span(x), _span(first).neg()
    count = min(MODEL_CALLS, rotation(sum(_span(each).nbytes for each in weights) or 1))
    sets = [weights, *([_copy(each) for each in weights] for _ in range(1, count))]

    def steps(function: Callable[..., object], length: int) -> None:
        for index in range(length):
            torch.neg(source, out=written)
            function(x, *sets[index % count])

    graphs = {
        name: _capture(functools.partial(steps, function), 1, MODEL_CALLS)
        for name, function in functions.items()
    }
    return {name: each / MODEL_CALLS for name, each in _replay(graphs, budget).items()}


def cold(
    calls: Mapping[Name, Call], budget: float = 0.05, head_start: int = HEAD_START_CYCLES
) -> dict[Name, float]:
    """GPU time of one call that finds nothing in L2. The events add about 4 µs."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    for call in calls.values():
        call()

    def prepare() -> None:
        spin(head_start)
        flush.zero_()

    return _between_events(calls, prepare, budget)


def graph(calls: Mapping[Name, Sequence[Call]], budget: float = 0.05) -> dict[Name, float]:
    """GPU time per call in a chain: the same op back to back in a replayed graph.

    pmpp's kernels overlap each other there, which few programs allow; `model` is the fair timer.
    Each contender is one call per set of operands, and the graph goes through them in turn:
    `rotation` says how many sets keep L2 from helping. Twenty small sets still fit in L2, so
    it is flushed before each replay.
    """

    def steps(turns: Sequence[Call], length: int) -> None:
        # Results stay alive for a whole turn, so that allocated outputs rotate too.
        results: list[object] = [None] * len(turns)
        for index in range(length):
            results[index % len(turns)] = turns[index % len(turns)]()

    release()
    lengths = {name: max(GRAPH_CALLS, len(turns)) for name, turns in calls.items()}
    graphs = {
        name: _capture(functools.partial(steps, turns), len(turns), lengths[name])
        for name, turns in calls.items()
    }
    return {name: each / lengths[name] for name, each in _replay(graphs, budget).items()}


def rotation(operand_bytes: int) -> int:
    """Sets of operands for a graph: three times L2 in all, or a set for every call."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(GRAPH_CALLS, max(2, ceil_div(3 * l2_bytes, operand_bytes)))


def host(calls: Mapping[Name, Call], budget: float = 0.05) -> dict[Name, float]:
    """Wall time per call over thousands of calls, on tensors so small that the GPU keeps up."""
    return _by_the_clock(calls, HOST_CALLS, budget, torch.cuda.synchronize)


def wall(
    calls: Mapping[Name, Call], budget: float = 0.25, around: Around = contextlib.nullcontext
) -> dict[Name, float]:
    """Wall time per call, host and GPU together, for a whole training step."""
    return _by_the_clock(calls, 1, budget, torch.cuda.synchronize, around)


def cpu(calls: Mapping[Name, Call], budget: float = 0.02) -> dict[Name, float]:
    """Wall time per call on CPU tensors. It needs no GPU."""
    return _by_the_clock(calls, CPU_CALLS, budget, lambda: None)


def release() -> None:
    """Gives back the memory that timings have left cached, once there is much of it."""
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _CACHED_BYTES:
        _site.cache_clear()
        torch.cuda.empty_cache()


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the tensor's first element to its last, as a dense vector."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps the strides and the alignment, which `clone` does not."""
    span, lead = _span(tensor), tensor.data_ptr() % _ALIGNMENT // tensor.element_size()
    memory = span.new_empty(lead + len(span))[lead:].copy_(span)
    return memory.as_strided(tensor.shape, tensor.stride())


@functools.cache
def _site(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream for captures, and a graph that keeps their shared memory pool alive.

    A new pool for each capture would cost more than its timing.
    """
    stream, keeper = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        keeper.capture_begin()
        torch.zeros(1, device="cuda")
        keeper.capture_end()
    return stream, keeper


def _capture(steps: Callable[[int], None], warm_up: int, length: int) -> torch.cuda.CUDAGraph:
    """Captures by hand, because `torch.cuda.graph` empties the allocator's cache every time."""
    captured, (stream, keeper) = torch.cuda.CUDAGraph(), _site(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        steps(warm_up)  # Compiles, plans and makes cuBLAS's workspace for this stream.
        stream.synchronize()
        captured.capture_begin(keeper.pool())
        try:
            steps(length)
        finally:
            captured.capture_end()
    captured.replay()  # The first replay uploads the graph.
    return captured


def _replay(graphs: Mapping[Name, torch.cuda.CUDAGraph], budget: float) -> dict[Name, float]:
    """L2 is flushed by a read, which leaves no dirty lines for the timed call to write back."""
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")

    def prepare() -> None:
        # A graph is one launch, so the host needs less of a head start.
        spin(HEAD_START_CYCLES // 10)
        flush.sum()

    return _between_events({name: each.replay for name, each in graphs.items()}, prepare, budget)


def _rounds(names: Sequence[Name], budget: float) -> Iterator[list[Name]]:
    """The order of each round, for as long as the budget lasts."""
    shuffler = random.Random(0)
    deadline = time.perf_counter() + budget * len(names)
    for done in itertools.count():
        if done >= MAX_ROUNDS or (done >= MIN_ROUNDS and time.perf_counter() >= deadline):
            return
        yield shuffler.sample(names, len(names))


def _between_events(calls: Mapping[Name, Call], prepare: Call, budget: float) -> dict[Name, float]:
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    starts = {name: torch.cuda.Event(enable_timing=True) for name in calls}
    ends = {name: torch.cuda.Event(enable_timing=True) for name in calls}
    torch.cuda.synchronize()
    for order in _rounds(list(calls), budget):
        for name in order:
            prepare()
            starts[name].record()
            calls[name]()
            ends[name].record()
        torch.cuda.synchronize()
        for name in order:
            samples[name].append(starts[name].elapsed_time(ends[name]) / 1e3)
    return {name: SUMMARY(seconds) for name, seconds in samples.items()}


def _by_the_clock(
    calls: Mapping[Name, Call],
    repeats: int,
    budget: float,
    finish: Call,
    around: Around = contextlib.nullcontext,
) -> dict[Name, float]:
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for name, call in calls.items():
        with around(name):
            call()
    finish()
    for order in _rounds(list(calls), budget):
        for name in order:
            call = calls[name]
            with around(name):
                start = time.perf_counter()
                for _ in range(repeats):
                    call()
                finish()
                samples[name].append((time.perf_counter() - start) / repeats)
    return {name: SUMMARY(seconds) for name, seconds in samples.items()}
