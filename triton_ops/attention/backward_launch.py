"""Turns a backward problem into launches: the queries' records, and then each gradient's kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.problems.attention import Matrices
from pmpp.problems.attention_backward import BackwardProblem
from pmpp.triton_ops.attention import backward_kernels, backward_records
from pmpp.triton_ops.attention.launch import band_arguments
from pmpp.triton_ops.matmul.launch import Launch

_AXES = ("batch", "head", "row", "column")
_ABSENT = Matrices(0, 0, 0, 0, False)


class _Config(NamedTuple):
    #: The rows that a CTA keeps, and those in each tile that it walks.
    own: int
    walked: int
    warps: int
    stages: int

    @property
    def tile(self) -> int:
        """The queries that share a summary."""
        return max(self.own, self.walked)


#: By the bytes in an element and the most columns in a head. Each fits the 99 KiB of shared memory
#: that the smallest cards have.
_CONFIGS = {
    (2, 64): _Config(64, 64, 4, 3),
    (2, 128): _Config(64, 32, 4, 3),
    (2, 256): _Config(32, 32, 4, 1),
    (2, 512): _Config(16, 16, 4, 1),
    (4, 64): _Config(32, 32, 4, 2),
    (4, 128): _Config(32, 16, 4, 2),
    (4, 256): _Config(16, 16, 4, 1),
    (4, 512): _Config(8, 16, 8, 1),
}
#: Hopper has room for larger tiles, which halve the time of the widest heads.
_HOPPER_CONFIGS = {**_CONFIGS, (2, 256): _Config(64, 64, 8, 2), (2, 512): _Config(32, 32, 8, 2)}


def prepare(problem: BackwardProblem, card: Card) -> Callable[..., None]:
    """Returns `launch(results, grad, result, lse, q, k, v, mask, ...)`, for dQ, dK and dV."""
    x, (dq, dk, dv) = problem.forward, problem.gradients
    record = _records(problem, card)
    of_keys = _kernel(problem, card, "keys", (x.batches, x.key_heads, x.keys), dk, dv)
    of_queries = _kernel(problem, card, "queries", (x.batches, x.heads, x.queries), dq)

    def launch(results: Any, *tensors: Any, scale: float, softcap: float, **_: object) -> None:
        inputs = record(results[3], *tensors)
        of_keys(*inputs, results[1], results[2], scale, softcap)
        of_queries(*inputs, results[0], None, scale, softcap)

    return launch


def prepare_mask(problem: BackwardProblem, card: Card) -> Callable[..., None]:
    """The same, for the mask's gradient."""
    x, (gradient,) = problem.forward, problem.gradients
    sizes = zip((x.batches, x.heads, x.queries), gradient, strict=False)
    record = _records(problem, card)
    of_mask = _kernel(problem, card, "mask", tuple(n if step else 1 for n, step in sizes), gradient)

    def launch(out: Any, *tensors: Any, scale: float, softcap: float, **_: object) -> None:
        of_mask(*record(None, *tensors), out, None, scale, softcap)

    return launch


def _config(problem: BackwardProblem, card: Card) -> _Config:
    x, configs = problem.forward, _HOPPER_CONFIGS if card.arch == 90 else _CONFIGS
    return configs[x.dtype.itemsize, next_power_of_2(max(x.key_size, x.value_size, 64))]


def _vector(problem: BackwardProblem, *tensors: Matrices) -> int:
    has_vectors = all(each.has_vectors for each in tensors)
    return VECTOR_BYTES // problem.forward.dtype.itemsize if has_vectors else 1


def _strides(unit: int, **tensors: tuple[int, ...]) -> dict[str, int]:
    return {
        f"{name}_{axis}": step if axis == "column" else step // unit
        for name, steps in tensors.items()
        for axis, step in zip(_AXES, steps, strict=False)
    }


def _records(problem: BackwardProblem, card: Card) -> Callable[..., tuple[Any, ...]]:
    """Returns a function that writes the records, and gives the other kernels' first arguments."""
    x, tile = problem.forward, _config(problem, card).tile
    x.require_small_indices()
    tiles, vector = (
        x.batches * x.heads * ceil_div(x.queries, tile),
        _vector(problem, problem.grad, x.out),
    )
    launch = Launch(
        backward_records.attention_records_kernel,
        tiles,
        card,
        **_strides(vector, grad=problem.grad, result=x.out),
        **_strides(1, mask=x.mask or _ABSENT, lse=problem.lse[:3], extents=problem.extents),
        **{f"{name}_strides": steps for name, steps in problem.length_strides.items()},
        **band_arguments(x.band),
        sequences=x.sequences,
        heads=x.heads,
        queries=x.queries,
        keys=x.keys,
        VALUE_SIZE=x.value_size,
        VECTOR=vector,
        TILE=tile,
    )

    def record(deltas: Any, *tensors: Any) -> tuple[Any, ...]:
        grad, result, lse, q, k, v, mask, extents, _, *lengths = tensors
        records = q.new_empty(tiles * tile * backward_records.FIELDS.value, dtype=torch.int32)
        summaries = q.new_empty(tiles * backward_records.SUMMARY.value, dtype=torch.int32)
        launch(grad, result, lse, mask, extents, *lengths, deltas, records, summaries)
        return q, grad, k, v, mask, records, summaries

    return record


def _kernel(
    problem: BackwardProblem,
    card: Card,
    of: str,
    shape: tuple[int, ...],
    first: Matrices,
    second: Matrices = _ABSENT,
) -> Launch:
    """For gradients whose batches, heads and rows are `shape`."""
    x, config = problem.forward, _config(problem, card)
    vector = _vector(problem, x.q, x.k, x.v, problem.grad)
    blocks = math.prod(shape[:2]) * ceil_div(shape[2], config.own)
    return Launch(
        backward_kernels.attention_backward_kernel,
        blocks * ceil_div(x.keys, config.walked) if of == "mask" else blocks,
        card,
        **_strides(vector, q=x.q, grad=problem.grad, k=x.k, v=x.v, second=second),
        **_strides(1 if of == "mask" else vector, first=first),
        **_strides(1, mask=x.mask or _ABSENT),
        **{name: getattr(x, name) for name in ("batches", "heads", "queries", "keys", "group")},
        **dict(zip(("own_batches", "own_heads", "own_rows"), shape, strict=True)),
        KEY_SIZE=x.key_size,
        VALUE_SIZE=x.value_size,
        VECTOR=vector,
        BLOCK_M=config.walked if of == "keys" else config.own,
        BLOCK_N=config.own if of == "keys" else config.walked,
        TILE=config.tile,
        HAS_SOFTCAP=x.has_softcap,
        OF=of,
        num_warps=config.warps,
        num_stages=config.stages,
    )
