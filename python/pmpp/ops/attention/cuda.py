"""Plans attention for Hopper, in 16 bits. Nothing that is chosen here changes a row's bits."""

import math
from dataclasses import replace
from typing import Any

import torch

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div, round_up
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.core.sizes import contiguous_strides
from pmpp.problems import attention as problems
from pmpp.problems.attention import AttentionProblem, MaskProblem, Matrices

ARCH = 90
#: By the most columns in a head: keys in a KV tile, and the most consumers in a CTA.
_SHAPES = {64: (128, 2), 128: (128, 2), 256: (64, 1), 512: (32, 1)}
#: As in `csrc/kernels/attention/params.cuh`.
_CONSUMER_ROWS, _MAX_CLUSTER = 64, 8
#: The most rows in a pack, and columns in a head, that the kernel's decode variant takes.
_DECODE_ROWS, _DECODE_COLUMNS = 8, 256
#: With more chunks, the empty ones are skipped. That costs the combine kernel one more load.
_MAX_UNSKIPPED_CHUNKS = 16
#: What L2 can fetch in the time that a decode kernel takes to start and to read its mask.
_MAX_PREFETCHED_BYTES = 8 << 20
_SCRATCH_ALIGNMENT = 256
#: The share of L2 for the keys and values that CTAs read at the same time.
_L2_DIVISOR = 2
#: With fewer packs in a section, too much of it would be padding.
_MIN_SECTION_PACKS = 8


class Steps:
    """The steps of a plan so far, and the bytes of scratch that they use."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch = 0

    def reserve(self, size: int) -> Buffer:
        start = self.scratch
        self.scratch = start + round_up(size, _SCRATCH_ALIGNMENT)
        return Buffer("scratch", start)

    def copy(
        self, name: str, tensor: Matrices, shape: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[Buffer, Matrices]:
        """Copies an argument to dense rows. Broadcast dimensions stay broadcast."""
        outer = [size if stride else 1 for size, stride in zip(shape[:3], tensor, strict=False)]
        sizes = (*outer, shape[3])
        copy = self.reserve(math.prod(sizes) * dtype.itemsize)
        settings: Settings = {"sizes": sizes, "strides": tensor[:4]}
        self.steps.append(Step(f"attention_copy_{dtype.itemsize}", [Buffer(name), copy], settings))
        pairs = zip(contiguous_strides(sizes), tensor[:3], strict=False)
        dense = [new if old else 0 for new, old in pairs]
        return copy, Matrices(dense[0], dense[1], dense[2], 1, True)


def plan(problem: AttentionProblem, card: Card) -> Plan:
    if card.arch != ARCH or problem.dtype == torch.float32:
        raise Unsupported("its attention is for 16-bit dtypes on Hopper")
    problem.require_small_indices()
    steps, inputs = Steps(), {name: Buffer(name) for name in ("q", "k", "v", "mask")}
    copies: dict[str, Any] = {}
    batches, keys = problem.batches, problem.keys
    query_rows = (batches, problem.heads, problem.queries)
    key_rows = (problem.key_batches, problem.key_heads, keys)
    for name, shape, dtype in (
        ("q", (*query_rows, problem.key_size), problem.dtype),
        ("k", (*key_rows, problem.key_size), problem.dtype),
        ("v", (*key_rows, problem.value_size), problem.dtype),
        ("mask", (*query_rows, keys), problem.mask_dtype),
    ):
        tensor = getattr(problem, name)
        if dtype and not (tensor.column == 1 if name == "mask" else tensor.has_vectors):
            inputs[name], copies[name] = steps.copy(name, tensor, shape, dtype)
    problem = replace(problem, **copies)

    mask, extents = _mask(problem, inputs["mask"], steps, card)
    columns = max(problem.key_size, problem.value_slices[0][1])
    head_dim = next(each for each in _SHAPES if columns <= each)
    schedule, splits = _schedule(problem, card, head_dim)
    has_combine = splits > schedule["cluster"]
    partials = steps.reserve(4 * problem.partial_floats(splits)) if has_combine else None
    is_packed = problem.cu_seqlens_q is not None
    settings: Settings = {
        **mask,
        **schedule,
        **_keys(problem),
        **{name: problems.index_strides(getattr(problem, name)) for name in problems.INDICES},
        "q": problem.q[:3],
        "key_size": problem.key_size,
        "sequences": problem.sequences,
        "band": problem.band,
        "chunk": problems.CHUNK,
    }
    is_decode = _is_decode(problem, schedule["packed_heads"])
    is_biased = problem.has_softcap or problem.mask_dtype not in (None, torch.bool)
    element = dtype_name(problem.dtype)
    variant = f"{'decode_' * is_decode}{'biased_' * is_biased}{element}_{head_dim}"
    for start, size in problem.value_slices:
        out = Buffer("out", start * problem.out_dtype.itemsize)
        v = inputs["v"]._replace(offset=inputs["v"].offset + start * problem.dtype.itemsize)
        results = [out, Buffer("second"), partials or out, Buffer("sinks")]
        output: Settings = {
            "rows": query_rows,
            "value_size": size,
            "out": problem.out[:3],
            "splits": splits,
            "skips_chunks": has_combine and (is_packed or splits > _MAX_UNSKIPPED_CHUNKS),
            "is_fp32": problem.out_dtype == torch.float32,
            "sinks_step": problem.sinks_step,
            "has_fp32_sinks": problem.sinks_dtype == torch.float32,
        }
        buffers = [*results, *{**inputs, "v": v}.values(), extents, *map(Buffer, problems.INDICES)]
        steps.steps.append(Step(f"attention_{variant}", buffers, {**output, **settings}))
        if has_combine:
            steps.steps.append(Step(f"attention_combine_{element}", results, output))
    return Plan(steps.steps, steps.scratch)


def plan_scan(problem: MaskProblem, card: Card) -> Plan:
    """The mask scan alone, for several calls of attention to share."""
    if card.arch != ARCH:
        raise Unsupported("its attention is for Hopper")
    steps, mask = Steps(), Buffer("mask")
    if problem.mask.column != 1:
        mask, dense = steps.copy(
            "mask", problem.mask, (*problem.shape, problem.keys), problem.dtype
        )
        problem = problem._replace(mask=dense)
    _scan(problem, mask, Buffer("out"), steps, card)
    return Plan(steps.steps, steps.scratch)


def _keys(problem: AttentionProblem) -> Settings:
    """Where the keys and values lie.

    Pages that follow each other in memory count as one batch entry, so that TMA can load a tile
    across neighbouring pages.
    """
    batches, keys, tensors = problem.key_batches, problem.keys, (problem.k, problem.v)
    page_size, pages = (keys, batches) if problem.block_table else (1, keys)
    if problem.block_table and (keys == 1 or all(x.batch == keys * x.row for x in tensors)):
        k, v = ((0, x.head, x.batch // keys) for x in tensors)
        batches, keys = 1, batches * keys
    else:
        k, v = (x[:3] for x in tensors)
    return {
        "k": k,
        "v": v,
        "key_batches": batches,
        "key_heads": problem.key_heads,
        "keys": keys,
        "capacity": problem.capacity,
        "page_size": page_size,
        "pages": pages,
    }


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _mask(
    problem: AttentionProblem, mask: Buffer, steps: Steps, card: Card
) -> tuple[Settings, Buffer]:
    """The mask's settings, and the buffer of its rows' extents. Adds a scan if one is needed."""
    if problem.mask is None:
        return {"mask_bytes": 0}, mask
    scan, extents = problem.scan, Buffer("extents")
    if not problem.has_extents:
        extents = steps.reserve(4 * scan.words)
        _scan(scan, mask, extents, steps, card)
    return _mask_settings(scan), extents


def _mask_settings(scan: MaskProblem) -> Settings:
    return {"mask_bytes": scan.dtype.itemsize, "mask": scan.mask[:3], "mask_shape": scan.shape}


def _scan(scan: MaskProblem, mask: Buffer, extents: Buffer, steps: Steps, card: Card) -> None:
    (batches, heads, rows), sequence_ctas = scan.shape, 0
    if rows > 1:  # They share a matrix's keys, a warp's worth at a time.
        sequence_ctas = min(ceil_div(card.num_sms, batches * heads), ceil_div(scan.keys, 32))
    settings: Settings = {
        **_mask_settings(scan),
        "keys": scan.keys,
        "band": scan.band,
        "seqused_k": problems.index_strides(scan.seqused_k),
        "sequence_ctas": sequence_ctas,
        "fills_lists": extents.name == "out",
    }
    buffers = [mask, extents, Buffer("seqused_k"), steps.reserve(4 * scan.scratch_words)]
    steps.steps.append(Step(f"attention_scan_{dtype_name(scan.dtype)}", buffers, settings))


def _is_decode(problem: AttentionProblem, packed_heads: int) -> bool:
    is_small = packed_heads * problem.queries <= _DECODE_ROWS
    return is_small and problem.key_size <= _DECODE_COLUMNS and not problem.cu_seqlens_q


def _cluster(problem: AttentionProblem, card: Card, packs: int) -> int:
    """A cluster's CTAs at decode: one for each chunk if all clusters run at once, or else one."""
    chunks = problem.chunks
    # A cluster does one unit of work, but a mask may put each query in a sequence of its own.
    if problem.seen_keys <= problems.CHUNK or (problem.mask and problem.mask_shape[2] > 1):
        return 1
    # A cluster must lie within one GPC, so clusters of more than two leave some SMs unused.
    usable_sms = card.num_sms if chunks == 2 else card.num_sms * 3 // 4
    return chunks if chunks <= _MAX_CLUSTER and packs * chunks <= usable_sms else 1


def _schedule(problem: AttentionProblem, card: Card, head_dim: int) -> tuple[dict[str, int], int]:
    """The tile scheduler's settings, and the number of CTAs that share a row's keys (split-KV)."""
    block_n, max_consumers = _SHAPES[head_dim]
    group = problem.packable_heads
    # Packed sequences are tiled as one long one, with an extra block for each.
    is_packed, batches, queries = problem.cu_seqlens_q is not None, problem.batches, problem.queries
    typical = ceil_div(batches * queries, problem.sequences)
    if is_packed:
        batches, queries = 1, batches * queries
    # PackGQA: a pack is as many of the heads that share their keys as need the fewest consumers.
    packed_heads = min(
        (count for count in range(min(group, _CONSUMER_ROWS), 0, -1) if group % count == 0),
        key=lambda count: group // count * ceil_div(typical, _CONSUMER_ROWS // count),
    )
    packs = batches * (problem.heads // packed_heads)
    tiles = ceil_div(queries, _CONSUMER_ROWS // packed_heads)
    # A second consumer shares the first one's KV tiles, but is added only once every SM has work.
    consumers = max_consumers if tiles > 1 and packs * tiles > card.num_sms else 1
    m_blocks = ceil_div(tiles, consumers)
    ctas = packs * (m_blocks + is_packed * problem.sequences)
    cluster = _cluster(problem, card, packs) if _is_decode(problem, packed_heads) else 1
    splits = cluster if cluster > 1 else problem.num_splits(ctas, card.num_sms, block_n)

    section_packs, section_stride = (
        _section(problem, card, packed_heads, m_blocks)
        if splits == 1 and not is_packed
        else (1, m_blocks)
    )
    kv_bytes = 2 * problem.batches * problem.key_heads * problem.keys
    kv_bytes *= problem.key_size + problem.value_size
    shares_keys = problem.batches > 1 and problem.k.batch == 0
    settings = {
        "packed_heads": packed_heads,
        "consumers": consumers,
        "cluster": cluster,
        "evict_first": packed_heads == problem.group and not shares_keys,
        "prefetches_chunk": problem.mask is not None and kv_bytes <= _MAX_PREFETCHED_BYTES,
        "m_blocks": m_blocks,
        "section_packs": min(section_packs, packs),
        "section_stride": section_stride,
        "blocks": min(ctas * splits, card.num_sms),
    }
    return settings, splits


def _section(
    problem: AttentionProblem, card: Card, packed_heads: int, m_blocks: int
) -> tuple[int, int]:
    """The packs in a section of the schedule, and the work indices from one section to the next.

    A section's keys and values fit in L2, and its work is sorted by cost. Waves are dealt to the
    CTAs forwards and backwards in turn, so padding a section to an even number of waves gives
    each CTA the same amount of work.
    """
    if m_blocks == 1 or not (problem.band.has_bound or (problem.mask and problem.mask.row)):
        return 1, m_blocks
    pack_bytes = 2 * problem.seen_keys * (problem.key_size + problem.value_size) * packed_heads
    fitting = card.l2_bytes // _L2_DIVISOR * problem.group // pack_bytes
    two_waves = 2 * card.num_sms
    least = ceil_div(_MIN_SECTION_PACKS * m_blocks, two_waves)
    stride = two_waves * max(fitting * m_blocks // two_waves, least)
    return stride // m_blocks, stride
