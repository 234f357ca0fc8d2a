"""Turns a problem into launches: any scan of the mask, attention, and any split-KV combine."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div
from pmpp.problems import attention as problems
from pmpp.problems.attention import AttentionProblem, Band, MaskProblem, Matrices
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
    (2, 512): _Config(16, 16, 2),
    (4, 64): _Config(64, 32, 2),
    (4, 128): _Config(32, 32, 2),
    (4, 256): _Config(16, 16, 2),
    (4, 512): _Config(16, 16, 1),
}
_CTAS_PER_SM = 2
#: The rows that a CTA scans, and the keys that one looks for in all rows.
_SCANNED_ROWS, _SOUGHT_KEYS = 8, 64
#: CTAs for the ragged ends of packed sequences. With more sequences, a CTA takes several blocks.
_MAX_EXTRA_BLOCKS = 64
_UNBOUNDED = 1 << 30


def prepare_scan(scan: MaskProblem, card: Card) -> Callable[..., None]:
    """Returns `launch(extents, mask, seqused_k)`."""
    (batches, heads, rows), keys = scan.shape, scan.keys
    matrices = batches * heads
    shared = {**_mask_strides(scan.mask), "mask_rows": rows, "heads": heads, "keys": keys}
    scanned = 1 if rows == 1 else _SCANNED_ROWS
    find_extents = Launch(
        masks.attention_extents_kernel,
        matrices * ceil_div(rows, scanned),
        card,
        **{**shared, **band_arguments(scan.band)},
        seqused_k_strides=problems.index_strides(scan.seqused_k),
        ROWS=scanned,
    )
    seeking = matrices * ceil_div(keys, _SOUGHT_KEYS)
    find_seen = Launch(masks.attention_seen_kernel, seeking, card, **shared, KEYS=_SOUGHT_KEYS)
    find_sequences = Launch(
        masks.attention_sequences_kernel,
        matrices,
        card,
        **shared,
        matrices=matrices,
        ROWS=1 if rows == 1 else 128 if rows <= 1024 else 1024,
    )

    def launch(extents: torch.Tensor, mask: torch.Tensor, seqused_k: Any, **_: object) -> None:
        notes = mask.new_empty(2 * matrices * rows, dtype=torch.int32)
        places = mask.new_empty(matrices * keys, dtype=torch.int32)
        find_extents(mask, extents, notes, seqused_k)
        if rows > 1:
            find_seen(mask, extents, notes, places)
        find_sequences(mask, extents, notes, places)

    return launch


def prepare(problem: AttentionProblem, card: Card) -> Callable[..., None]:
    """Returns `launch(results, *tensors, **options)`, for the op's arguments."""
    problem.require_small_indices()
    itemsize, pack_gqa = problem.dtype.itemsize, problem.packable_heads
    key_width = _width(problem.key_size)
    config = _CONFIGS[itemsize, max(key_width, _width(problem.value_slices[0][1]), 64)]
    packs, blocks = problem.heads // pack_gqa, ceil_div(problem.queries * pack_gqa, config.block_m)
    if problem.cu_seqlens_q:
        blocks = blocks * problem.batches + min(problem.sequences, _MAX_EXTRA_BLOCKS)
    else:
        packs *= problem.batches
    chunks = problem.num_splits(packs * blocks, _CTAS_PER_SM * card.num_sms, config.block_n)
    has_vectors = problem.q.has_vectors and problem.k.has_vectors and problem.v.has_vectors
    vector = VECTOR_BYTES // itemsize if has_vectors else 1
    mask_shape = problem.mask_shape if problem.mask else (1, 1, 1)
    of_rows = {"heads": problem.heads, "queries": problem.queries, "chunks": chunks}
    of_rows["sinks_step"] = problem.sinks_step
    sizes = ("batches", "keys", "key_batches", "capacity", "sequences", "group")
    arguments = {
        **{key: x for name in "qkv" for key, x in _strides(problem, name, vector).items()},
        **{f"{name}_column": getattr(problem, name).column for name in "qkv"},
        **{
            f"{name}_strides": problems.index_strides(getattr(problem, name))
            for name in problems.INDICES
        },
        **{name: getattr(problem, name) for name in sizes},
        **dict(zip(("mask_batches", "mask_heads", "mask_rows"), mask_shape, strict=True)),
        **_strides(problem, "out", vector),
        **_mask_strides(problem.mask or _ABSENT),
        **band_arguments(problem.band),
        "pack_gqa": pack_gqa,
        "blocks": blocks,
        "KEY_SIZE": problem.key_size,
        "KEY_WIDTH": key_width,
        "VECTOR": vector,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "CHUNK": problems.CHUNK,
        "CAPS": problem.has_softcap,
        "COMBINES": chunks == 1 and problem.chunks > 1,
        "SCREENS": problem.queries > 1 and (problem.band.has_bound or mask_shape[2] > 1),
        "num_warps": 4,
        "num_stages": config.stages,
    }
    launches = []
    for start, size in problem.value_slices:
        shared = {**of_rows, "VALUE_START": start, "VALUE_SIZE": size, "VALUE_WIDTH": _width(size)}
        attend = Launch(
            kernels.attention_kernel, packs * blocks * chunks, card, **arguments, **shared
        )
        shared |= {**_strides(problem, "out", 1), "num_warps": 1}
        launches.append(
            (attend, Launch(kernels.attention_combine_kernel, problem.rows, card, **shared))
        )
    scan = prepare_scan(problem.scan, card) if problem.mask and not problem.has_extents else None

    def launch(results: Any, *tensors: Any, scale: float, softcap: float, **_: object) -> None:
        q, k, v, mask, extents, sinks, *indices = tensors
        partials = None
        if scan:
            extents = q.new_empty(problem.scan.words, dtype=torch.int32)
            scan(extents, mask, indices[problems.INDICES.index("seqused_k")])
        if chunks > 1:
            partials = q.new_empty(problem.partial_floats(chunks), dtype=torch.float32)
        for attend, combine in launches:
            attend(q, k, v, mask, extents, sinks, *indices, *results, partials, scale, softcap)
            if chunks > 1:
                combine(partials, *results, sinks)

    return launch


def _mask_strides(mask: Matrices) -> dict[str, int]:
    return dict(zip(("mask_batch", "mask_head", "mask_row", "mask_key"), mask, strict=False))


def band_arguments(band: Band) -> dict[str, int]:
    left, right = (_UNBOUNDED if side < 0 else side for side in band[:2])
    return {"left": left, "right": right, "lower_right": int(band.lower_right)}


def _width(size: int) -> int:
    return max(next_power_of_2(size), 16)


def _strides(problem: AttentionProblem, name: str, unit: int) -> dict[str, int]:
    tensor = getattr(problem, name)
    return {f"{name}_{axis}": getattr(tensor, axis) // unit for axis in ("batch", "head", "row")}
