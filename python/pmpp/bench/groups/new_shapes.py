"""What matmul costs the host when every call has a size that none before it had."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import pmpp
from pmpp.bench import timing
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Time

#: A size grows by one, as the keys do in decode, for each call that the host timer makes.
_SIZES = range(300, 301 + timing.MIN_ROUNDS * timing.HOST_CALLS)
#: These load the kernels, and are not timed. They have every alignment.
_WARM_UP = [*range(292, 300), *range(_SIZES.stop, _SIZES.stop + 8), *_SIZES[50::100]]
_MAX_SIZE = 2048

Operands = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class NewShapeCase(Case):
    name: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    #: The operands of a size, as views of tensors of `shapes`.
    views: Callable[[torch.Tensor, torch.Tensor, int], Operands]

    def measure(self, machine: Machine, result: Measurement) -> None:
        a, b = (machine.random(*shape, dtype=torch.bfloat16) for shape in self.shapes)
        at = partial(self.views, a, b)
        for size in _WARM_UP:
            compare(pmpp.matmul(*at(size)), torch.matmul(*at(size)))
        sizes = [size for size in range(_SIZES.start, _MAX_SIZE) if size not in _WARM_UP]
        operands = [at(size) for size in sizes]

        def through_the_sizes(function: Callable[..., object]) -> timing.Call:
            remaining = iter(operands)
            return lambda: function(*next(remaining))

        calls = {"auto": through_the_sizes(pmpp.matmul), "eager": through_the_sizes(torch.matmul)}
        result.timer, result.seconds = "host", machine.timers.host(calls, 0)


GROUPS = [
    Group(
        "matmul-host-new",
        "Host cost when every call has a new size, with the kernels loaded",
        [
            NewShapeCase(
                "matmul, a new M", ((_MAX_SIZE, 256), (256, 256)), lambda a, b, m: (a[:m], b.T)
            ),
            NewShapeCase(
                "matmul, a new N",
                ((8, 4, 64), (8, _MAX_SIZE, 64)),
                lambda a, b, n: (a, b[:, :n].mT),
            ),
            NewShapeCase(
                "matmul, a new K",
                ((8, 4, _MAX_SIZE), (8, _MAX_SIZE, 64)),
                lambda a, b, k: (a[..., :k].contiguous(), b[:, :k]),
            ),
            NewShapeCase(
                "matmul, a new batch",
                ((_MAX_SIZE, 16, 32), (_MAX_SIZE, 32, 32)),
                lambda a, b, batch: (a[:batch], b[:batch]),
            ),
        ],
        [Time(300, "µs")],
    )
]
