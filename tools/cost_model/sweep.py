"""Times the likeliest tilings of the fitted kernel on many shapes, and records them for the fit.

    python tools/cost_model/sweep.py [FILE]

It needs an H100 and about two minutes. As in the benchmark's model timer, a torch kernel writes the
input before each product of a replayed graph, and the weights never come from L2.
"""

import collections
import ctypes
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from shapes import shapes
from timings import PATH, Shape, write

from pmpp.core.card import H100
from pmpp.core.plan import Step
from pmpp.gemm.packing import Scratch
from pmpp.gemm.sm90.swap_ab import choice, launch
from pmpp.gemm.sm90.swap_ab.tiling import Tiling
from pmpp.native import build
from pmpp.native.builder.recipe import Recipe
from pmpp.torch_private.measuring import spin

#: In elements: the most of an operand or a result, and all the weights that take turns.
ROOM, POOL = 640 << 20, 2 << 30
#: Keeps the card busy until the host has launched the graph.
HEAD_START_CYCLES = 150_000
Product = Callable[[dict[str, int]], None]


def load_runner() -> ctypes.CDLL:
    """The kernels with `runner.cpp` in place of the bindings."""
    recipe = Recipe.read(build.SOURCES, (90,))
    files = {name: text for name, text in recipe.files.items() if name.startswith("kernels/")}
    files["runner.cpp"] = Path(__file__).with_name("runner.cpp").read_text()
    runner = ctypes.CDLL(str(build.library(replace(recipe, files=files))))
    runner.prepare.restype = ctypes.c_void_p
    runner.run.argtypes = [ctypes.c_void_p] * 3
    return runner


def rough_microseconds(shape: Shape) -> float:
    weights = shape.n * shape.k * (1 + shape.gated)
    return max(shape.m * weights / 3.5e8, min(shape.groups or 1, shape.m) * weights / 1.5e6)


def likeliest(shape: Shape) -> Iterator[Tiling]:
    """The model's favourites, but few of any one kind, so that its mistakes show."""
    time = rough_microseconds(shape)
    count = 32 if time < 40 else 20 if time < 300 else 12
    kinds: collections.Counter[Tiling] = collections.Counter()
    for place, tiling in enumerate(choice.ranked(shape.work().typical(), H100)):
        if count == 0 or place == 300:
            return
        kinds[kind := tiling._replace(tokens=0, piece=0, slabs=0)] += 1
        if place < count // 3 or kinds[kind] <= (4 if tiling.blocks == 1 and time < 40 else 2):
            count -= 1
            yield tiling


class Timer:
    def __init__(self) -> None:
        self.runner, self.stream, self.next_weight = load_runner(), torch.cuda.Stream(), 0
        torch.cuda.set_stream(self.stream)
        self.pool = torch.randn(POOL, device="cuda", dtype=torch.bfloat16)
        self.a, self.out, self.scratch = (self.pool[:ROOM].neg() for _ in range(3))

    def product(self, steps: list[Step]) -> Product:
        prepared = [(self.runner.prepare(step.line().encode()), step.buffers) for step in steps]

        def run(addresses: dict[str, int]) -> None:
            for step, buffers in prepared:
                pointers = [addresses[name] + offset for name, offset in buffers]
                array = (ctypes.c_void_p * len(pointers))(*pointers)
                self.runner.run(step, array, self.stream.cuda_stream)

        return run

    def capture(
        self, shape: Shape, product: Product, offsets: torch.Tensor, calls: int
    ) -> torch.cuda.CUDAGraph:
        size = (shape.groups or 1) * shape.n * shape.k
        source, a = self.pool[: shape.m * shape.k], self.a[: shape.m * shape.k]
        tensors = {"a": a, "out": self.out, "scratch": self.scratch, "offsets": offsets}
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(calls):
            torch.neg(source, out=a)
            b = self._weight(size)
            product({**addresses, "b": b, "gate": b, "up": self._weight(size * shape.gated)})
        graph.capture_end()
        return graph

    def nanoseconds(self, graphs: list[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
        """The graphs take turns, so that the card's clock drifts alike for all."""
        events = [[] for _ in graphs]
        for _ in range(rounds):
            for index in random.sample(range(len(graphs)), len(graphs)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
                spin(HEAD_START_CYCLES)
                self.pool[: H100.l2_bytes].view(torch.float32).sum()  # Evicts the weights.
                start.record()
                graphs[index].replay()
                end.record()
                events[index].append((start, end))
        self.stream.synchronize()
        return [statistics.median(a.elapsed_time(b) for a, b in each) * 1e6 for each in events]

    def _weight(self, size: int) -> int:
        start = self.next_weight if self.next_weight + size <= POOL else 0
        self.next_weight = start + size
        return self.pool.data_ptr() + 2 * start

    def offsets(self, shape: Shape) -> torch.Tensor:
        """Groups differ in size by chance and by a fifth more, as a router's do."""
        weights = (1 + 0.2 * torch.randn(shape.groups or 1)).clamp(min=0.1)
        picks = torch.multinomial(weights, shape.m, replacement=True)
        return picks.bincount(minlength=shape.groups).cumsum(0).int().cuda()

    def sweep(self, shape: Shape, tilings: list[Tiling]) -> dict[Tiling, int]:
        work, offsets = shape.work(), self.offsets(shape)
        time = rough_microseconds(shape)
        calls, rounds = (12, 5) if time < 40 else (4, 5) if time < 300 else (2, 3)
        products = [self.product(launch.steps(work, x, H100, Scratch())) for x in tilings]
        graphs = [self.capture(shape, x, offsets, calls) for x in (lambda _: None, *products)]
        alone, *times = self.nanoseconds(graphs, rounds)
        return {x: round((time - alone) / calls) for x, time in zip(tilings, times, strict=True)}


def main(path: Path = PATH) -> None:
    torch.manual_seed(0)
    timer = Timer()
    write({shape: timer.sweep(shape, [*likeliest(shape)]) for shape in shapes()}, path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
