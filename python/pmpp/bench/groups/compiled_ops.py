"""The three ops among other ops under `torch.compile`, against the same code all in torch."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

import pmpp
from pmpp.bench.groups.matmul import product
from pmpp.bench.groups.seed import SEED
from pmpp.bench.kernel_case import Function, KernelCase
from pmpp.bench.machine import Machine, short_name
from pmpp.bench.targets import Group, Speed
from pmpp.problems.grayscale import DEFAULT_WEIGHTS

Operands = Callable[[Machine], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class GraphCase(KernelCase):
    def why_skipped(self, machine: Machine) -> str | None:
        return super().why_skipped(machine) if machine.compiled else "it needs the compiler"

    def contenders(self, machine: Machine) -> dict[str, Function]:
        return {"auto": machine.compile(self.ours), "compiled": machine.compile(self.expression)}


def _case(
    name: str, operands: Operands, graph: Function, ours: Function, theirs: Function
) -> GraphCase:
    """`graph` takes the op, and then the operands."""
    functions = partial(graph, ours), partial(graph, theirs)
    return GraphCase(name, operands, *functions, backends=("auto",), has_out=False, scale=1)


_STEPS: dict[str, Function] = {
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "scale": lambda x: x * 0.7,
    "shift": lambda x: x - 0.45,
    "clamp": lambda x: x.clamp(-2, 2),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[-1:]),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
}


def _weighted_sum(image: torch.Tensor) -> torch.Tensor:
    red, green, blue = (
        x.float() * w for x, w in zip(image.unbind(-1), DEFAULT_WEIGHTS, strict=True)
    )
    return (red + green + blue).to(image.dtype)


def _chain(draw: random.Random, op: str) -> GraphCase:
    """Up to two elementwise steps, the op, and then up to three steps or norms."""
    before = draw.sample([name for name in _STEPS if "norm" not in name], draw.randint(0, 2))
    after = draw.sample([*_STEPS], draw.randint(not before, 3))
    dtype = draw.choice((torch.bfloat16, torch.float16, torch.float32))
    if op == "vadd":
        shape = [draw.choice((512, 2048, 8192)), draw.choice((768, 2048, 4096))]
    else:
        shape = [draw.choice((4, 16, 64)), *[draw.choice((224, 512))] * 2, 3]
    is_bytes = op == "grayscale" and draw.random() < 0.5

    def operands(machine: Machine) -> list[torch.Tensor]:
        stored = torch.uint8 if is_bytes else dtype
        return [machine.random(*shape, dtype=stored) for _ in range(1 + (op == "vadd"))]

    def graph(function: Function, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        x = x / 255 if is_bytes else x
        for name in before:
            x = _STEPS[name](x)
        x = function(x, *others)
        for name in after:
            x = _STEPS[name](x)
        return x.to(dtype)

    kind = f"{'uint8 to ' * is_bytes}{short_name(dtype)} {'x'.join(map(str, shape))}"
    name = f"{op} {kind}: {', '.join([*before, op, *after])}"
    theirs = torch.add if op == "vadd" else _weighted_sum
    return _case(name, operands, graph, getattr(pmpp, op), theirs)


def _after_product(name: str, graph: Function, *shapes: tuple[int, ...]) -> GraphCase:
    plain = product(_M, _N, _K, torch.bfloat16, transposed=True)

    def operands(machine: Machine) -> list[torch.Tensor]:
        others = (machine.random(*shape, dtype=torch.bfloat16) for shape in shapes)
        return [*plain.operands(machine), *others]

    return _case(f"{plain.name}, compiled {name}", operands, graph, pmpp.matmul, torch.matmul)


_M, _N, _K = 8192, 4096, 1024
_draw = random.Random(SEED)

GROUPS = [
    Group(
        "compiled-chains",
        "20 drawn chains of elementwise ops and norms around vadd or grayscale",
        [_chain(_draw, op) for op in ("vadd", "grayscale") for _ in range(10)],
        [Speed("minimum", 0.97, "compiled")],
    ),
    Group(
        "compiled-epilogues",
        "pmpp.matmul and then torch's ops, which the compiler makes its epilogue",
        [
            _after_product("bias, GELU", lambda f, a, b, c: functional.gelu(f(a, b) + c), (_N,)),
            _after_product("bias, SiLU", lambda f, a, b, c: functional.silu(f(a, b) + c), (_N,)),
            _after_product("ReLU, residual", lambda f, a, b, c: f(a, b).relu() + c, (_M, _N)),
        ],
        [Speed("minimum", 1.3, "compiled")],
    ),
]
