"""Times tilings of sm90_swap_ab on many shapes, and records them for the fit.

    python tools/cost_model/sweep.py tools/cost_model/h100.csv.gz

It needs an H100 or H200 and about three minutes. As in the benchmark's model timer, a torch
kernel writes the input before each product of a replayed graph, and no weight comes from L2.
"""

import random
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from shapes import shapes
from timings import Shape, write

from pmpp.core.card import H100, Card
from pmpp.core.op import Op, Result
from pmpp.core.plan import Plan
from pmpp.gemm.packing import Scratch
from pmpp.gemm.sm90 import swap_ab
from pmpp.gemm.sm90.swap_ab.tiling import Tiling
from pmpp.registration.library import register
from pmpp.torch_private.measuring import spin

#: In elements: the most of `a`, and all the weights that take turns.
ROOM, POOL = 640 << 20, 2 << 30
#: Keeps the card busy until the host has launched the graph.
HEAD_START_CYCLES = 150_000


def _result(a: torch.Tensor, *_: Any, shape: list[int], tiling: list[int]) -> Result:
    m, n = shape[:2]
    return Result((m, n), (n, 1), a.dtype, a.device)


def _plan(problem: tuple[Shape, Tiling], card: Card) -> Plan:
    (shape, tiling), scratch = problem, Scratch()
    return Plan(swap_ab.FAMILY.steps(shape.product(), tiling, card, scratch), scratch.bytes)


def _no_formula(*_: Any, **__: Any) -> None:
    raise RuntimeError("the sweep needs the CUDA back end")


#: The tiling is an argument, so that the bindings cache a plan for each one.
OP = Op(
    name="_sweep",
    tensors="Tensor a, Tensor b, Tensor gate, Tensor up, Tensor offsets",
    options="int[] shape, int[] tiling",
    check=_result,
    formula=_no_formula,
    describe=lambda *_, shape, tiling: (Shape(*shape), Tiling(*tiling)),
    cuda=_plan,
    kernels="gemm",
)


def rough_microseconds(shape: Shape) -> float:
    weights = shape.n * shape.k * (1 + shape.gated)
    return max(shape.m * weights / 3.5e8, min(shape.groups or 1, shape.m) * weights / 1.5e6)


def sample(shape: Shape, count: int) -> list[Tiling]:
    """A third each of the model's favourites, the best of other kinds, and random tilings.

    A fit that saw only the favourites could not learn what the model wrongly rejects.
    """
    product = shape.product().representative()
    ranked = [*swap_ab.ranked(product, H100)]
    chosen = dict.fromkeys(ranked[: count // 3])
    kinds = [each for each in swap_ab.candidates(product, H100) if each not in chosen]
    chosen |= dict.fromkeys(kinds[: count // 3])
    rest = [each for each in ranked if each not in chosen]
    return [*chosen, *random.sample(rest, min(count - len(chosen), len(rest)))]


class Timer:
    def __init__(self) -> None:
        register(OP)
        self.stream, self.next_weight = torch.cuda.Stream(), 0
        torch.cuda.set_stream(self.stream)
        self.weights = torch.randn(POOL, device="cuda", dtype=torch.bfloat16)
        self.a = self.weights[:ROOM].neg()

    def multiply(self, shape: Shape, tiling: Tiling, offsets: torch.Tensor) -> None:
        size = (shape.groups or 1) * shape.n * shape.k
        b, up = self._weight(size), self._weight(size * shape.gated)
        options = {"shape": shape, "tiling": [*map(int, tiling)], "backend": "cuda"}
        torch.ops.pmpp._sweep.default(self.a, b, b, up, offsets, **options)

    def _weight(self, size: int) -> torch.Tensor:
        start = self.next_weight if self.next_weight + size <= POOL else 0
        self.next_weight = start + size
        return self.weights[start : start + size]

    def capture(
        self, shape: Shape, tiling: Tiling | None, offsets: torch.Tensor, calls: int, pool: Any
    ) -> torch.cuda.CUDAGraph:
        """Without a tiling, the graph holds only the torch kernels."""
        source, a = self.weights[: shape.m * shape.k], self.a[: shape.m * shape.k]
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool)
        for _ in range(calls):
            torch.neg(source, out=a)
            if tiling is not None:
                self.multiply(shape, tiling, offsets)
        graph.capture_end()
        return graph

    def nanoseconds(self, graphs: list[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
        """The graphs take turns, so that the card's clock drifts alike for all."""
        events = [[] for _ in graphs]
        for _ in range(rounds):
            for index in random.sample(range(len(graphs)), len(graphs)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
                spin(HEAD_START_CYCLES)
                self.weights[: H100.l2_bytes].view(torch.float32).sum()  # Evicts the weights.
                start.record()
                graphs[index].replay()
                end.record()
                events[index].append((start, end))
        self.stream.synchronize()
        return [statistics.median(a.elapsed_time(b) for a, b in each) * 1e6 for each in events]

    def offsets(self, shape: Shape) -> torch.Tensor:
        """Groups differ in size by chance and by a fifth more, as a router's do."""
        shares = (1 + 0.2 * torch.randn(shape.groups or 1)).clamp(min=0.1)
        picks = torch.multinomial(shares, shape.m, replacement=True)
        return picks.bincount(minlength=shape.groups).cumsum(0).int().cuda()

    def sweep(self, shape: Shape, tilings: list[Tiling]) -> dict[Tiling, int]:
        offsets, time = self.offsets(shape), rough_microseconds(shape)
        calls, rounds = (12, 5) if time < 40 else (4, 5) if time < 300 else (2, 3)
        self.multiply(shape, tilings[0], offsets)  # Loads the kernels outside of a capture.
        pool = torch.cuda.graph_pool_handle()
        graphs = [self.capture(shape, each, offsets, calls, pool) for each in (None, *tilings)]
        alone, *times = self.nanoseconds(graphs, rounds)
        del graphs
        if torch.cuda.memory_reserved() > 16 * POOL:  # A pool is not reused once it has no graph.
            torch.cuda.empty_cache()
        return {x: round((time - alone) / calls) for x, time in zip(tilings, times, strict=True)}


def main(path: Path) -> None:
    torch.manual_seed(0)
    random.seed(0)
    timer, timings = Timer(), {}
    for shape in shapes():
        count = 36 if rough_microseconds(shape) < 300 else 12
        timings[shape] = timer.sweep(shape, sample(shape, count))
    write(timings, path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
