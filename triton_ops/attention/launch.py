"""Turns a problem into launches: any scan of the mask, attention, and any split-KV combine."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.problems import attention as problems
from pmpp.problems.attention import AttentionProblem, Matrices
from pmpp.triton_ops.attention import kernels, masks
from pmpp.triton_ops.matmul.launch import Launch

_ABSENT = Matrices(0, 0, 0, 0, False)


class _Config(NamedTuple):
    block_m: int
    block_n: int
    stages: int


#: By the bytes in an element and the most columns in a head. `block_n` fixes a row's bits. Each
#: fits the 99 KiB of shared memory that the smallest cards have.
_CONFIGS = {
    (2, 64): _Config(64, 64, 3),
    (2, 128): _Config(64, 64, 2),
    (2, 256): _Config(32, 32, 2),
    (4, 64): _Config(64, 32, 2),
    (4, 128): _Config(32, 32, 2),
    (4, 256): _Config(16, 16, 2),
}
_CTAS_PER_SM = 2
_SCANNED_ROWS = 8


def prepare(problem: AttentionProblem, card: Card) -> Callable[..., None]:
    """Returns `launch(results, q, k, v, mask, extents, **options)`.

    It scans the mask itself, since `extents` has the CUDA kernel's layout.
    """
    problem.refuse_what_no_kernel_takes()
    itemsize, pack_gqa = problem.dtype.itemsize, problem.packable_heads
    key_width, value_width = _width(problem.key_size), _width(problem.value_size)
    config = _CONFIGS[itemsize, max(key_width, value_width, 64)]
    packs = problem.batches * (problem.heads // pack_gqa)
    blocks = packs * ceil_div(problem.queries * pack_gqa, config.block_m)
    chunks = problem.num_splits(blocks, _CTAS_PER_SM * card.num_sms, config.block_n)
    has_vectors = problem.q.has_vectors and problem.k.has_vectors and problem.v.has_vectors
    vector = VECTOR_BYTES // itemsize if has_vectors else 1
    mask = problem.mask or _ABSENT
    mask_shape = problem.mask_shape if problem.mask else (1, 1, 1)
    mask_strides = {"mask_batch": mask.batch, "mask_head": mask.head, "mask_row": mask.row}
    of_mask = {**mask_strides, "mask_key": mask.column, "mask_rows": mask_shape[2]}
    of_keys = {"keys": problem.keys, "is_causal": int(problem.is_causal)}
    of_rows = {"heads": problem.heads, "queries": problem.queries, "chunks": chunks}
    of_values = {"VALUE_SIZE": problem.value_size, "VALUE_WIDTH": value_width}

    scanned = 1 if mask_shape[2] == 1 else _SCANNED_ROWS
    scan = Launch(
        masks.attention_extents_kernel,
        math.prod(mask_shape[:2]) * ceil_div(mask_shape[2], scanned),
        card,
        ROWS=scanned,
        **{**of_mask, **of_keys, "heads": mask_shape[1]},
    )
    attend = Launch(
        kernels.attention_kernel,
        blocks * chunks,
        card,
        **{key: x for name in "qkv" for key, x in _strides(problem, name, vector).items()},
        **{f"{name}_column": getattr(problem, name).column for name in "qkv"},
        **{**_strides(problem, "out", vector), **of_mask, **of_keys, **of_rows, **of_values},
        group=problem.group,
        pack_gqa=pack_gqa,
        KEY_SIZE=problem.key_size,
        KEY_WIDTH=key_width,
        VECTOR=vector,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        CHUNK=problems.CHUNK,
        COMBINES=chunks == 1 and problem.seen_keys > problems.CHUNK,
        num_warps=4,
        num_stages=config.stages,
    )
    combine = Launch(
        kernels.attention_combine_kernel,
        problem.rows,
        card,
        **{**_strides(problem, "out", 1), **of_rows, **of_values},
        num_warps=1,
    )

    def launch(results: tuple[torch.Tensor, ...], *tensors: Any, scale: float, **_: object) -> None:
        q, k, v, mask = tensors[:4]
        extents = partials = None
        if mask is not None:
            extents = q.new_empty(math.prod(mask_shape) * masks.WORDS.value, dtype=torch.int32)
            scan(mask, extents)
        if chunks > 1:
            partials = q.new_empty(problem.partial_floats(chunks), dtype=torch.float32)
        attend(q, k, v, mask, extents, *results, partials, scale)
        if chunks > 1:
            combine(partials, *results)

    return launch


def _width(size: int) -> int:
    return max(next_power_of_2(size), 16)


def _strides(problem: AttentionProblem, name: str, unit: int) -> dict[str, int]:
    tensor = getattr(problem, name)
    return {f"{name}_{axis}": getattr(tensor, axis) // unit for axis in ("batch", "head", "row")}
