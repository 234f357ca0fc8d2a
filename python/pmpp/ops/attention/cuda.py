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
_SHAPES = {64: (128, 2), 128: (128, 2), 256: (64, 1)}
#: As in `csrc/kernels/attention/params.cuh`.
_CONSUMER_ROWS, ROWS_PER_ORIGIN, _EXTENT_WORDS, _MAX_CLUSTER = 64, 8, 4, 8
#: The most rows in a pack that the kernel's decode variant takes.
_DECODE_ROWS = 8
_SCRATCH_ALIGNMENT = 256
#: The share of L2 for the keys and values that CTAs read at the same time.
_L2_DIVISOR = 2
#: With fewer packs in a section, too much of it would be padding.
_MIN_SECTION_PACKS = 8


class _Steps:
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
    problem.refuse_what_no_kernel_takes()
    steps, inputs = _Steps(), {name: Buffer(name) for name in ("q", "k", "v", "mask")}
    copies: dict[str, Any] = {}
    batches, keys = problem.batches, problem.keys
    query_rows = (batches, problem.heads, problem.queries)
    key_rows = (batches, problem.key_heads, keys)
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

    mask, extents = _mask(problem, inputs["mask"], steps)
    head_dim = next(each for each in _SHAPES if max(problem.key_size, problem.value_size) <= each)
    schedule, splits = _schedule(problem, card, head_dim)
    has_combine = splits > schedule["cluster"]
    partials = steps.reserve(4 * problem.partial_floats(splits)) if has_combine else Buffer("out")
    results = [Buffer("out"), Buffer("second"), partials]
    output: Settings = {
        "rows": query_rows,
        "value_size": problem.value_size,
        "out": problem.out[:3],
        "splits": splits,
        "is_fp32": problem.out_dtype == torch.float32,
    }
    settings: Settings = {
        **output,
        **mask,
        **schedule,
        **{name: getattr(problem, name)[:3] for name in "qkv"},
        "key_heads": problem.key_heads,
        "keys": keys,
        "key_size": problem.key_size,
        "is_causal": problem.is_causal,
        "chunk": problems.CHUNK,
    }
    buffers = [*results, *inputs.values(), extents]
    kernel = "attention_decode" if _is_decode(problem, schedule["packed_heads"]) else "attention"
    steps.steps.append(Step(f"{kernel}_{_name(problem.dtype)}_{head_dim}", buffers, settings))
    if has_combine:
        steps.steps.append(Step(f"attention_combine_{_name(problem.dtype)}", results, output))
    return Plan(steps.steps, steps.scratch)


def plan_scan(problem: MaskProblem, card: Card) -> Plan:
    """The mask scan alone, for several calls of attention to share."""
    if card.arch != ARCH:
        raise Unsupported("its attention is for Hopper")
    if problem.seqused_k or (problem.band.has_bound and problem.band != problems.Band(right=0)):
        raise Unsupported("its scan takes no lengths or windows")
    steps, mask = _Steps(), Buffer("mask")
    if problem.mask.column != 1:
        mask, dense = steps.copy(
            "mask", problem.mask, (*problem.shape, problem.keys), problem.dtype
        )
        problem = problem._replace(mask=dense)
    return Plan([*steps.steps, _scan(problem, mask, Buffer("out"))], steps.scratch)


def extents_words(batches: int, heads: int, rows: int) -> int:
    """The 32-bit words that a scan writes: each row's extent, and then the origins."""
    return batches * heads * (rows * _EXTENT_WORDS + (rows - 1) // ROWS_PER_ORIGIN + 1)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _mask(problem: AttentionProblem, mask: Buffer, steps: _Steps) -> tuple[Settings, Buffer]:
    """The mask's settings, and the buffer of its rows' extents. Adds a scan if one is needed."""
    if problem.mask is None or problem.mask_dtype is None:
        return {"mask_bytes": 0}, mask
    shape, extents = problem.mask_shape, Buffer("extents")
    scan = MaskProblem(problem.mask, problem.mask_dtype, shape, problem.keys, problem.band, None)
    if not problem.has_extents:
        extents = steps.reserve(4 * extents_words(*shape))
        steps.steps.append(_scan(scan, mask, extents))
    return _mask_settings(scan), extents


def _mask_settings(scan: MaskProblem) -> Settings:
    return {"mask_bytes": scan.dtype.itemsize, "mask": scan.mask[:3], "mask_shape": scan.shape}


def _scan(scan: MaskProblem, mask: Buffer, extents: Buffer) -> Step:
    settings: Settings = {
        **_mask_settings(scan),
        "keys": scan.keys,
        "is_causal": scan.band.has_bound,
    }
    return Step(f"attention_scan_{_name(scan.dtype)}", [mask, extents], settings)


def _is_decode(problem: AttentionProblem, packed_heads: int) -> bool:
    return packed_heads * problem.queries <= _DECODE_ROWS


def _cluster(problem: AttentionProblem, card: Card, packs: int) -> int:
    """A cluster's CTAs at decode: one for each chunk if all clusters run at once, or else one."""
    chunks = ceil_div(problem.seen_keys, problems.CHUNK)
    # A cluster must lie within one GPC, so clusters of more than two leave some SMs unused.
    usable_sms = card.num_sms if chunks == 2 else card.num_sms * 3 // 4
    return chunks if chunks <= _MAX_CLUSTER and packs * chunks <= usable_sms else 1


def _schedule(problem: AttentionProblem, card: Card, head_dim: int) -> tuple[dict[str, int], int]:
    """The tile scheduler's settings, and the number of CTAs that share a row's keys (split-KV)."""
    block_n, max_consumers = _SHAPES[head_dim]
    group = problem.packable_heads
    # PackGQA: a pack is as many of the heads that share their keys as need the fewest consumers.
    packed_heads = min(
        (count for count in range(min(group, _CONSUMER_ROWS), 0, -1) if group % count == 0),
        key=lambda count: group // count * ceil_div(problem.queries, _CONSUMER_ROWS // count),
    )
    packs = problem.batches * (problem.heads // packed_heads)
    tiles = ceil_div(problem.queries, _CONSUMER_ROWS // packed_heads)
    # A second consumer shares the first one's KV tiles, but is added only once every SM has work.
    consumers = max_consumers if tiles > 1 and packs * tiles > card.num_sms else 1
    m_blocks = ceil_div(tiles, consumers)
    cluster = _cluster(problem, card, packs) if _is_decode(problem, packed_heads) else 1
    splits = cluster if cluster > 1 else problem.num_splits(packs * m_blocks, card.num_sms, block_n)

    section_packs, section_stride = (
        _section(problem, card, packed_heads, m_blocks) if splits == 1 else (1, m_blocks)
    )
    shares_keys = problem.batches > 1 and problem.k.batch == 0
    settings = {
        "packed_heads": packed_heads,
        "consumers": consumers,
        "cluster": cluster,
        "evict_first": packed_heads == problem.group and not shares_keys,
        "m_blocks": m_blocks,
        "section_packs": min(section_packs, packs),
        "section_stride": section_stride,
        "blocks": min(packs * m_blocks * splits, card.num_sms),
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
    if m_blocks == 1 or not (problem.is_causal or (problem.mask and problem.mask.row)):
        return 1, m_blocks
    pack_bytes = 2 * problem.seen_keys * (problem.key_size + problem.value_size) * packed_heads
    fitting = card.l2_bytes // _L2_DIVISOR * problem.group // pack_bytes
    two_waves = 2 * card.num_sms
    least = ceil_div(_MIN_SECTION_PACKS * m_blocks, two_waves)
    stride = two_waves * max(fitting * m_blocks // two_waves, least)
    return stride // m_blocks, stride
