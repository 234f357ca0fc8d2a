"""What a call costs the host, on tensors so small that the GPU is done before the next launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import pmpp
from pmpp.bench import timing
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.groups.grayscale import expression
from pmpp.bench.kernel_case import Function
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed, Time

#: Our call, the peer's call, and what ours must return.
Setup = tuple[Callable[[], Tensor], Callable[[], Tensor], Tensor]

#: A size grows by one, as the keys do in decode, for each call that the host timer makes.
_SIZES = range(300, 301 + timing.MIN_ROUNDS * timing.HOST_CALLS)
#: These sizes load the kernels for every alignment, and are not timed.
_WARM_UP = [*range(292, 300), *range(_SIZES.stop, _SIZES.stop + 8), *_SIZES[50::100]]
_MAX_SIZE = 2048


@dataclass(frozen=True)
class HostCase(Case):
    """A call of one back end, exactly as a user writes it."""

    name: str
    #: Takes three 64×64 matrices of fp16.
    setup: Callable[[Tensor, Tensor, Tensor], Setup]
    backends: tuple[str, ...] = ("auto",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        matrices = (machine.random(64, 64, dtype=torch.float16) for _ in "abc")
        ours, peer, expected = self.setup(*matrices)
        ours().fill_(torch.nan)  # So that the check sees the warm path, which is the one timed.
        calls = result.correct({self.backends[0]: ours}, partial(compare, expected=expected))
        result.timer, result.seconds = "host", machine.timers.host({**calls, "eager": peer}, 0.08)


@dataclass(frozen=True)
class NewShapeCase(Case):
    """matmul, when every call has a size that none before it had."""

    name: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    #: The operands of a size, as views of tensors of `shapes`.
    views: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]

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


def _vadd_out(a: Tensor, b: Tensor, c: Tensor) -> Setup:
    return lambda: torch.ops.pmpp.vadd(a, b, out=c), lambda: torch.add(a, b, out=c), a + b


def _vadd(a: Tensor, b: Tensor, c: Tensor) -> Setup:
    return lambda: pmpp.vadd(a, b), lambda: torch.add(a, b), a + b


def _grayscale_out(a: Tensor, b: Tensor, c: Tensor) -> Setup:
    rgb = torch.stack([a, b, c], -1)
    gray = expression()(rgb)
    return lambda: torch.ops.pmpp.grayscale(rgb, out=c), lambda: torch.add(a, b, out=c), gray


def _matmul_out(a: Tensor, b: Tensor, c: Tensor) -> Setup:
    return lambda: torch.ops.pmpp.matmul(a, b, out=c), lambda: torch.mm(a, b, out=c), a @ b


def _matmul(a: Tensor, b: Tensor, c: Tensor) -> Setup:
    return lambda: pmpp.matmul(a, b), lambda: torch.mm(a, b), a @ b


def _triton(op: str, a: Tensor, b: Tensor, c: Tensor) -> Setup:
    weights, offsets = torch.stack([b, c]), a.new_tensor([1, len(a)], dtype=torch.int32)
    q, k, v = (each[None, None] for each in (a, b, c))
    attention = torch.ops.pmpp._attention.default
    calls: dict[str, Function] = {
        "matmul": partial(pmpp.matmul, a, b),
        "gated_matmul": partial(pmpp.gated_matmul, a, b, c),
        "grouped_matmul": partial(pmpp.grouped_matmul, a, weights, offsets),
        "attention": lambda backend: attention(q, k, v, scale=0.125, backend=backend)[0],
    }
    expected = calls[op](backend="torch")
    return partial(calls[op], backend="triton"), lambda: torch.matmul(a, b), expected


def _ten_adds(add: Function) -> Function:
    """Adds with `out=` are the calls that eager torch makes fastest."""

    def chain(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        for _ in range(10):
            a = add(a, b, out=c)
        return c

    return chain


def _replayed(a: Tensor, b: Tensor, c: Tensor) -> Setup:
    ours, peer = pmpp.replay(_ten_adds(pmpp.vadd)), _ten_adds(torch.add)
    return lambda: ours(a, b, c), lambda: peer(a, b, c), peer(a, b, torch.empty_like(c))


GROUPS = [
    Group(
        "vadd-host",
        "Host cost against torch.add",
        [
            HostCase("torch.ops.pmpp.vadd(a, b, out=c)", _vadd_out),
            HostCase("pmpp.vadd(a, b)", _vadd),
        ],
        [Speed("minimum", 0.85, "eager")],
    ),
    Group(
        "grayscale-host",
        "Host cost against torch.add",
        [HostCase("torch.ops.pmpp.grayscale(image, out=c)", _grayscale_out)],
        [Speed("minimum", 0.85, "eager")],
    ),
    Group(
        "matmul-host",
        "Host cost against torch.mm",
        [
            HostCase("torch.ops.pmpp.matmul(a, b, out=c)", _matmul_out),
            HostCase("pmpp.matmul(a, b)", _matmul),
        ],
        [Speed("minimum", 1.2, "eager")],
    ),
    Group(
        "matmul-host-triton",
        "Host cost of the Triton back end's products and attention, against torch.matmul",
        [
            HostCase(f'{op}, backend="triton"', partial(_triton, op), ("triton",))
            for op in ("matmul", "gated_matmul", "grouped_matmul", "attention")
        ],
        [Speed("minimum", 0.9, "eager", "triton")],
    ),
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
    ),
    Group(
        "model-replay",
        "Launch-bound code under pmpp.replay, against eager torch",
        [HostCase("ten chained 64x64 adds", _replayed)],
        [Speed("minimum", 3, "eager")],
    ),
]
