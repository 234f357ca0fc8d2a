"""Single torch ops in the invariance mode, on random sizes, axes and layouts."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

import pmpp
from pmpp.bench import timing
from pmpp.bench.case import Case, Measurement, compare_norm
from pmpp.bench.groups.seed import SEED
from pmpp.bench.kernel_case import SHORT_SECONDS, Function
from pmpp.bench.layouts import Layout, draw_layout, draw_shape, log_uniform, make_all
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, mean_and_floor

COUNT = 200
#: Bounds on the largest input. Rounding a size up may double it.
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20
#: torch scans any axis but the last with one thread, which takes seconds if it is much longer.
_MAX_OUTER_SCAN = 1 << 14
#: Of a matrix in a product.
_LEAST_SIDE = 16

#: A call's text, its function and its operands.
Drawn = tuple[str, Function, Sequence[Layout]]


@dataclass(frozen=True)
class RoutedCase(Case):
    """It is timed as a brief `KernelCase` is, but each contender by itself, in its own mode."""

    name: str
    function: Function
    layouts: Sequence[Layout]

    def measure(self, machine: Machine, result: Measurement) -> None:
        operands = make_all(self.layouts, machine)
        x, call = operands[0], partial(self.function, *operands)
        for index in operands[1:]:
            if not index.is_floating_point():
                index.random_(len(x))
        # In fp64, since torch's own scans and scatters round after each addition.
        exact = self.function(*(t.double() if t.is_floating_point() else t for t in operands))
        tolerance = 1e-3 if x.dtype == torch.float32 else 3e-2
        check = partial(compare_norm, expected=exact, tolerance=tolerance)
        if not result.correct({"auto": pmpp.batch_invariant()(call)}, check):
            return
        result_bytes, sizes = exact.numel() * x.itemsize, [each.nbytes for each in operands]
        result.bytes_moved, result.timer = result_bytes + sum(sizes), "cold"
        del exact, check
        for name in "eager", "auto":
            with pmpp.batch_invariant(name == "auto"):
                result.extra_bytes[name] = machine.extra_bytes(call)
                seconds = machine.timers.cold({name: call}, 0, timing.HEAD_START_CYCLES // 2)
                if name == "eager" and seconds[name] < SHORT_SECONDS:
                    result.timer = "model"
                if result.timer == "model":
                    result.cold_seconds |= seconds
                    seconds = machine.timers.model({name: self.function}, *operands)
                result.seconds |= seconds
        result.allowed_bytes = max(result_bytes + max(sizes) // 2, result.extra_bytes["eager"])


_REDUCTIONS: dict[str, Function] = {
    "sum": torch.sum,
    "nansum": torch.nansum,
    "mean": torch.mean,
    "var": torch.var,
    "std": torch.std,
    "var_mean": lambda x, dim: torch.var_mean(x, dim)[0],
    "norm1": partial(torch.linalg.vector_norm, ord=1),
    "norm2": torch.linalg.vector_norm,
    "logsumexp": torch.logsumexp,
}


def _any_input(rng: random.Random, elements: int, dtype: torch.dtype) -> Layout:
    return draw_layout(rng, draw_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 3, 4]), elements), dtype)


def _reduction(rng: random.Random, elements: int, dtype: torch.dtype) -> Drawn:
    name, x = rng.choice([*_REDUCTIONS, "sum", "sum", "mean"]), _any_input(rng, elements, dtype)
    axes = range(len(x.shape))
    dims = sorted(rng.sample(axes, rng.choice([1, rng.randint(1, len(axes))])))
    return f"{name} over {','.join(map(str, dims))}", partial(_REDUCTIONS[name], dim=dims), [x]


def _along_an_axis(rng: random.Random, elements: int, dtype: torch.dtype) -> Drawn:
    name, x = rng.choice(["softmax", "log_softmax", "cumsum"]), _any_input(rng, elements, dtype)
    last = len(x.shape) - 1
    dim = rng.choice([last, rng.randint(0, last)])
    dim = last if name == "cumsum" and x.shape[dim] > _MAX_OUTER_SCAN else dim
    return f"{name} over {dim}", partial(getattr(torch, name), dim=dim), [x]


def _matrices(rng: random.Random, dtype: torch.dtype, *shape: int) -> Layout:
    """By rows or by columns."""
    *batch, rows, columns = range(len(shape))
    return Layout(dtype, shape, rng.choice([(), (*batch, columns, rows)]))


def _product(rng: random.Random, elements: int, dtype: torch.dtype) -> Drawn:
    name, matrices = rng.choice(["bmm", "addmm", "mv"]), partial(_matrices, rng, dtype)
    batch = log_uniform(rng, 2, 128) if name == "bmm" else 1
    m = log_uniform(rng, _LEAST_SIDE, elements // batch // _LEAST_SIDE)
    k = math.ceil(elements / batch / m)
    n = log_uniform(rng, _LEAST_SIDE, min(m, k))
    if name == "bmm":
        return name, torch.bmm, [matrices(batch, m, k), matrices(batch, k, n)]
    if name == "mv":
        return name, torch.mv, [matrices(m, k), Layout(dtype, (k,))]
    operands = [matrices(m, k), matrices(k, n), Layout(dtype, (n,))]
    return "addmm with alpha", lambda a, b, bias: torch.addmm(bias, a, b, alpha=0.5), operands


_IMAGE_OPS: dict[str, Function] = {
    "instance_norm": functional.instance_norm,
    "avg_pool2d": partial(functional.avg_pool2d, kernel_size=2),
    "adaptive_avg_pool2d": partial(functional.adaptive_avg_pool2d, output_size=7),
    "bilinear resizing": partial(functional.interpolate, scale_factor=1.5, mode="bilinear"),
}


def _layer(rng: random.Random, elements: int, dtype: torch.dtype) -> Drawn:
    name = rng.choice([*_IMAGE_OPS, "layer_norm"])
    if name == "layer_norm":
        width = log_uniform(rng, 64, 8192)
        x = draw_layout(rng, [math.ceil(elements / width), width], dtype)
        return name, lambda x: functional.layer_norm(x, x.shape[1:]), [x]
    channels, side = rng.choice([3, 32, 64, 320]), log_uniform(rng, 14, 224)
    shape = math.ceil(elements / channels / side**2), channels, side, side
    return name, _IMAGE_OPS[name], [Layout(dtype, shape, rng.choice([(), (0, 2, 3, 1)]))]


def _scatter(rng: random.Random, elements: int, dtype: torch.dtype) -> Drawn:
    width = 1 << rng.randint(0, 12)
    count = math.ceil(elements / width)
    shapes = (math.ceil(count / log_uniform(rng, 1, 16)), width), (count, width)
    operands = [*(Layout(dtype, shape) for shape in shapes), Layout(torch.int64, (count,))]
    if rng.random() < 0.5:
        return "index_add", lambda x, source, index: x.index_add(0, index, source), operands
    return (
        "scatter_add",
        lambda x, source, index: x.scatter_add(0, index[:, None].expand_as(source), source),
        operands,
    )


#: Each kind of call, and its share of the cases in percent.
_SHARES: dict[Callable[[random.Random, int, torch.dtype], Drawn], int] = {
    _reduction: 50,
    _along_an_axis: 26,
    _product: 9,
    _layer: 10,
    _scatter: 5,
}


def _case(rng: random.Random, number: int) -> RoutedCase:
    (draw,) = rng.choices(list(_SHARES), list(_SHARES.values()))
    dtype = rng.choice([torch.bfloat16, torch.float32])
    elements = log_uniform(rng, _LEAST_BYTES, _MOST_BYTES) // dtype.itemsize
    text, function, layouts = draw(rng, elements, dtype)
    name = f"routed {number}: {text}, {' and '.join(map(str, layouts[:2]))}"
    return RoutedCase(name, function, layouts)


def groups(seed: int = SEED) -> list[Group]:
    rng = random.Random(seed)
    return [
        Group(
            "invariance-routes",
            f"{COUNT} random calls of 1 MB and more in the mode, against plain torch",
            [_case(rng, number) for number in range(COUNT)],
            [
                *mean_and_floor(1.0, 0.6),
                Memory("torch's peak, or the result and half of the input"),
            ],
        )
    ]


# The reductions' constants were tuned on the cases of `SEED` itself.
GROUPS = groups(SEED + 1)
