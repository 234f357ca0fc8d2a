"""Turns a vadd problem into launches of the kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, Axis, ceil_div
from pmpp.problems.vadd import MAX_LAUNCH_ELEMENTS, VaddProblem, scalar_bits
from pmpp.triton_ops.hints import HINTS
from pmpp.triton_ops.vadd.configs import Config, block_shape, choose, has_tiny_planes, second_axis
from pmpp.triton_ops.vadd.kernel import BROADCAST, COLUMNS, ON_HOST, ROWS, STRIDED, vadd_kernel


def _access(
    problem: VaddProblem, operand: int, down: int | None, vectors: Sequence[int]
) -> tuple[int, int, bool]:
    """An operand's layout, alignment in bytes, and whether it is negated.

    The alignment is at most `vectors` along x and y, so that Triton maps all operands to threads
    in the same way.
    """
    each, step = problem.operands[operand], problem.axes[0].strides[operand]
    if each.on_host:
        return ON_HOST.value, 1, False
    along = down if operand and down and problem.is_transposed(operand, down) else 0
    layout = COLUMNS if along else {0: BROADCAST, 1: ROWS}.get(step, STRIDED)
    elements = vectors[1 if along else 0]
    while elements > 1 and not problem.is_aligned(operand, along, elements):
        elements //= 2
    return layout.value, elements * each.dtype.itemsize, each.negated


def _tiny_plane_axes(problem: VaddProblem, vector: int) -> list[Axis]:
    """The kernel's x (one vector or element), y (the count of those), then the axes within y."""
    size, strides = problem.axes[0]
    width = 1 if size % vector else vector
    along = [Axis(size // width, tuple(width * stride for stride in strides))] * (size > width)
    count = Axis(problem.elements // width, (0, 0, 0))
    return [Axis(width, strides), count, *along, *problem.outer_axes()]


def _launcher(problem: VaddProblem, card: Card, config: Config) -> Callable[..., None]:
    """A function of the three tensors, alpha's bits and the host operand's."""
    vector = VECTOR_BYTES // problem.max_itemsize if config.vectors else 1
    down, tiny_planes = second_axis(problem), has_tiny_planes(problem)
    if tiny_planes:
        transposed = None
        x, y, *outer = _tiny_plane_axes(problem, vector)
        block, planes = (x.size, config.block_bytes // problem.max_itemsize // x.size), 1
    else:
        transposed, outer = problem.transposed_axis(), list(problem.outer_axes(down))
        x, y = problem.axes[0], problem.axes[down] if down else Axis(1, (0, 0, 0))
        block, planes = block_shape(problem, config), math.prod(axis.size for axis in outer)

    vectors = tuple(vector if n % vector == 0 else 1 for n in (x.size, y.size if transposed else 1))
    blocks = ceil_div(x.size, block[0]) * ceil_div(y.size, block[1])
    pdl = config.prefetch and card.arch >= 90 and not triton.knobs.runtime.interpret
    hints = [*map(HINTS.index, (config.stores, config.loads, config.loads))]
    accesses = [
        (*_access(problem, i, transposed, vectors), hints[i], problem.rounds_once) for i in range(3)
    ]
    launch = vadd_kernel[(blocks * planes,)]
    arguments = (
        x.size // vectors[0],
        y.size // vectors[1],
        *(axis.strides[operand] for operand in range(3) for axis in (x, y)),
        tuple(number for axis in outer for number in (axis.size, *axis.strides)),
        tl.constexpr(tuple(accesses)),
        getattr(tl, str(problem.dtype).removeprefix("torch.").replace("bool", "int1")),
        tl.constexpr(block),
        tl.constexpr(vectors),
        down is None,
        tiny_planes,
        pdl,
        pdl and down is None and x.strides == (1, 1, 1),
    )
    options = {"num_warps": config.warps, "launch_pdl": pdl, "enable_fp_fusion": False}
    return lambda *varying: launch(*varying, *arguments, **options)


def _moved(tensors: Sequence[torch.Tensor], starts: Sequence[int]) -> list[torch.Tensor]:
    return [
        tensor.as_strided((), (), tensor.storage_offset() + start)
        for tensor, start in zip(tensors, starts, strict=True)
    ]


def prepare(
    problem: VaddProblem, card: Card, config: Config | None = None, limit: int = MAX_LAUNCH_ELEMENTS
) -> Callable[..., None]:
    """One launch for each part of `limit` elements. `config` forces their launch shape."""
    parts = [
        (starts if any(starts) else None, _launcher(part, card, config or choose(part, card)))
        for starts, part in problem.split_for_32bit_indexing(limit)
    ]
    dtype = problem.dtype
    fixed_alpha = None if problem.alpha is None else scalar_bits(problem.alpha, dtype)
    on_host = next((i for i, each in enumerate(problem.operands) if each.on_host), None)

    def launch(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, alpha: Any) -> None:
        tensors, alpha_bits, host_bits = [out, a, b], fixed_alpha, 0
        if alpha_bits is None:  # While the launch is recorded, `alpha` is a `FloatOption`.
            is_number = isinstance(alpha, int | float)
            alpha_bits = scalar_bits(alpha, dtype) if is_number else alpha.bits(dtype)
        if on_host:
            host_bits = scalar_bits(tensors[on_host].item(), dtype)
            tensors[on_host] = out  # Never read, but it has to be an address on the GPU.
        for starts, run in parts:
            run(*(_moved(tensors, starts) if starts else tensors), alpha_bits, host_bits)

    return launch
