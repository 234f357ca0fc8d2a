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
from pmpp.problems.attention import AttentionProblem, Matrices

ARCH = 90
#: By the most columns in a head: keys in a tile, and the most consumers in a block.
_SHAPES = {64: (128, 2), 128: (128, 2), 256: (64, 1)}
#: As in `csrc/kernels/attention/params.cuh`.
_CONSUMER_ROWS, _ROWS_PER_VOTE, _EXTENT_BYTES, _VOTE_BYTES = 64, 8, 16, 4
_SCRATCH_ALIGNMENT = 256
#: The share of L2 for the keys and values that blocks read at the same time.
_L2_DIVISOR = 2
#: Fewer packs in a section would leave too many of its places empty.
_FEWEST_MEMBERS = 8


class _Steps:
    """A plan in the making."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch = 0

    def reserve(self, size: int) -> Buffer:
        start = self.scratch
        self.scratch = start + round_up(size, _SCRATCH_ALIGNMENT)
        return Buffer("scratch", start)

    def pack(
        self, name: str, tensor: Matrices, shape: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[Buffer, Matrices]:
        """Copies an argument to dense rows. What is broadcast over them stays so."""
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
            inputs[name], copies[name] = steps.pack(name, tensor, shape, dtype)
    problem = replace(problem, **copies)

    mask, extents = _scan(problem, inputs["mask"], steps)
    width = next(each for each in _SHAPES if max(problem.key_size, problem.value_size) <= each)
    shares, parts = _share_out(problem, card, width)
    states = steps.reserve(4 * problem.part_floats(parts) if parts > 1 else 0)
    results = [Buffer("out"), Buffer("second"), states if parts > 1 else Buffer("out")]
    output: Settings = {
        "rows": query_rows,
        "value_size": problem.value_size,
        "out": problem.out[:3],
        "parts": parts,
        "is_wide": problem.out_dtype == torch.float32,
    }
    settings: Settings = {
        **output,
        **mask,
        **shares,
        **{name: getattr(problem, name)[:3] for name in "qkv"},
        "key_heads": problem.key_heads,
        "keys": keys,
        "key_size": problem.key_size,
        "is_causal": problem.is_causal,
        "chunk": problems.CHUNK,
    }
    buffers = [*results, *inputs.values(), extents]
    steps.steps.append(Step(f"attention_{_name(problem.dtype)}_{width}", buffers, settings))
    if parts > 1:
        steps.steps.append(Step(f"attention_combine_{_name(problem.dtype)}", results, output))
    return Plan(steps.steps, steps.scratch)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _scan(problem: AttentionProblem, mask: Buffer, steps: _Steps) -> tuple[Settings, Buffer]:
    """Adds the step that finds what each of a mask's rows shows. Gives how to find that, too."""
    if problem.mask is None or problem.mask_dtype is None:
        return {"mask_bytes": 0}, mask
    batches, heads, rows = problem.mask_shape
    matrix_bytes = rows * _EXTENT_BYTES + ceil_div(rows, _ROWS_PER_VOTE) * _VOTE_BYTES
    extents = steps.reserve(batches * heads * matrix_bytes)
    settings: Settings = {
        "mask_bytes": problem.mask_dtype.itemsize,
        "mask": problem.mask[:3],
        "mask_shape": (batches, heads, rows),
    }
    own: Settings = {**settings, "keys": problem.keys, "is_causal": problem.is_causal}
    steps.steps.append(Step(f"attention_scan_{_name(problem.mask_dtype)}", [mask, extents], own))
    return settings, extents


def _share_out(problem: AttentionProblem, card: Card, width: int) -> tuple[Settings, int]:
    """How rows go to consumers and blocks, and among how many blocks a row's keys go."""
    (tile, most_consumers), residents = _SHAPES[width], card.num_sms
    group = problem.packable_heads
    # As many of the heads that share their keys as need the fewest consumers.
    packed = min(
        (count for count in range(min(group, _CONSUMER_ROWS), 0, -1) if group % count == 0),
        key=lambda count: group // count * ceil_div(problem.queries, _CONSUMER_ROWS // count),
    )
    packs = problem.batches * (problem.heads // packed)
    shares = ceil_div(problem.queries, _CONSUMER_ROWS // packed)
    # A second consumer shares the first one's tiles, but only once every block has work.
    consumers = most_consumers if shares > 1 and packs * shares > residents else 1
    blocks = ceil_div(shares, consumers)
    parts = problem.parts(packs * blocks, residents, tile)

    members, window = _section(problem, card, packed, blocks) if parts == 1 else (1, blocks)
    settings = {
        "packed": packed,
        "consumers": consumers,
        "blocks": blocks,
        "members": min(members, packs),
        "window": window,
        "grid": min(packs * blocks * parts, residents),
    }
    return settings, parts


def _section(problem: AttentionProblem, card: Card, packed: int, blocks: int) -> tuple[int, int]:
    """The packs that are worked on together, and the places for items that they are given.

    Their keys stay in L2, and their items are sorted by cost. The blocks are dealt those forwards
    and backwards, so a whole number of double rounds gives each the same amount of work.
    """
    if blocks == 1 or not (problem.is_causal or (problem.mask and problem.mask.row)):
        return 1, blocks
    pack_bytes = 2 * problem.seen_keys * (problem.key_size + problem.value_size) * packed
    fitting = card.l2_bytes // _L2_DIVISOR * problem.group // pack_bytes
    double = 2 * card.num_sms
    window = double * max(fitting * blocks // double, ceil_div(_FEWEST_MEMBERS * blocks, double))
    return window // blocks, window
