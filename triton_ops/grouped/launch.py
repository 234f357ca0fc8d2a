"""Decides which operands of a grouped or gated product are packed, and prepares its launches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div
from pmpp.problems.grouped import GroupedProblem
from pmpp.triton_ops.grouped.configs import choose, choose_over_k
from pmpp.triton_ops.matmul import launch as matmul
from pmpp.triton_ops.matmul.configs import method_of, tile_count
from pmpp.triton_ops.matmul.operands import Operand


def prepare(problem: GroupedProblem, card: Card) -> Callable[..., None]:
    """Returns `launch(out, *tensors, **options)` for `grouped_matmul` or `gated_matmul`."""
    if problem.a.dtype == torch.float64:
        raise Unsupported("it takes no float64")
    if problem.groups == 0:
        return _clear

    a, b, out = matmul.operands_of(problem)
    weights = (
        [b, Operand.of(problem.up, problem.k, problem.n, problem.batch)] if problem.up else [b]
    )
    a = matmul.packed_if_needed(problem, card, a, problem.n, k_runs_down=False)
    # A group starts at any row, which a vector or TMA cannot do along the contiguous axis.
    if problem.is_grouped and a.transposed and problem.k:
        a = a.scratch(a.layout.dtype, a.planes, transposed=False)
    if problem.is_grouped and out.transposed:
        out = replace(out, layout=replace(out.layout, misalignment=out.layout.dtype.itemsize))
    inputs = [a, *(_packed_weight(problem, card, each) for each in weights)]
    config = choose(problem, card, matmul.is_vectorized(card, *inputs))
    tiles_n = ceil_div(problem.n * problem.weights, config.block_n)
    num_tiles = problem.most_row_tiles(config.block_m) * tiles_n
    axis = "m" if problem.is_grouped else None
    product = matmul.prepare_product(
        problem, card, config, inputs, out, num_tiles, problem.k, axis, problem.offsets_stride
    )

    def grouped(out: Any, a: Any, b: Any, offsets: Any, bias: Any, **_: object) -> None:
        product((a, b), out, bias, None, offsets)

    def gated(out: Any, a: Any, gate: Any, up: Any, offsets: Any, **_: object) -> None:
        out, *kept = out if problem.stores_aux else (out,)
        product((a, gate, up), out, None, None, offsets, *kept)

    return gated if problem.up else grouped


def _packed_weight(problem: GroupedProblem, card: Card, source: Operand) -> Operand:
    """The kernel does a weight's bf16x3 split itself, since a copy would hold unused experts."""
    if method_of(problem) != "bf16x3":
        reuse = problem.m // problem.groups
        return matmul.packed_if_needed(problem, card, source, reuse, k_runs_down=True)
    return source if source.has_vectors else source.scratch(torch.float32, 1, source.transposed)


def _clear(out: torch.Tensor | tuple[torch.Tensor, ...], *tensors: object, **_: object) -> None:
    for each in out if isinstance(out, tuple) else (out,):
        each.zero_()


def prepare_over_k(problem: GroupedProblem, card: Card) -> Callable[..., None]:
    """Returns `launch(out, a, b, offsets, **options)` for the product whose groups divide K."""
    if problem.a.dtype == torch.float64:
        raise Unsupported("it takes no float64")
    problem = replace(problem, tf32=False)  # Tensor cores read TF32 only along K.

    def packed(source: Operand, transposed: bool) -> Operand:
        """A group may start anywhere, so vectors have to run across K."""
        if method_of(problem) == "bf16x3":
            return source.scratch(torch.bfloat16, 3, transposed)
        if problem.k == 0 or (source.has_vectors and source.transposed == transposed):
            return source
        return source.scratch(source.layout.dtype, 1, transposed)

    a, b, out = matmul.operands_of(problem)
    inputs = packed(a, transposed=True), packed(b, transposed=False)
    # TMA would load terms beyond a group's end.
    config = replace(choose_over_k(problem, card), tma=False)
    num_tiles = tile_count(problem, config)
    product = matmul.prepare_product(
        problem, card, config, inputs, out, num_tiles, problem.k, "k", problem.offsets_stride
    )
    return lambda out, a, b, offsets, **_: product((a, b), out, None, None, offsets)
