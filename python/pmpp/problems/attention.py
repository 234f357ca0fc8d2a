"""Attention as sizes and strides, and the choices that both back ends make alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.geometry import VECTOR_BYTES, broadcast_strides, ceil_div, misalignment

#: A row's running softmax starts afresh at multiples of this many keys, counted from the
#: sequence's first. Shorter chunks spread decoding over more blocks, and cost prefill more folds.
CHUNK = 512
#: In the time of one tile of keys: starting and ending a block's work, and merging chunks.
_START_COST, _MERGE_COST = 1, 3
#: A bound on the chunks' states, which keeps a call's memory near that of its result.
_MOST_PART_BYTES = 32 << 20


class Matrices(NamedTuple):
    """The strides of a tensor of four axes, in elements; 0 along an axis that is broadcast."""

    batch: int
    head: int
    row: int
    column: int
    #: Whether each row is dense, and starts on a 16-byte boundary.
    has_vectors: bool


@dataclass(frozen=True)
class AttentionProblem:
    dtype: torch.dtype
    out_dtype: torch.dtype
    batches: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    q: Matrices
    k: Matrices
    v: Matrices
    out: Matrices
    mask: Matrices | None
    mask_dtype: torch.dtype | None
    is_causal: bool

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.key_heads

    @property
    def rows(self) -> int:
        return self.batches * self.heads * self.queries

    @property
    def seen_keys(self) -> int:
        return min(self.keys, self.queries) if self.is_causal else self.keys

    @property
    def packable_heads(self) -> int:
        """How many neighbouring heads share both their keys and their mask."""
        return 1 if self.mask is not None and self.mask.head else self.group

    @property
    def mask_shape(self) -> tuple[int, int, int]:
        """The batches, heads and rows in which what the mask shows may differ."""
        assert self.mask is not None
        return (
            self.batches if self.mask.batch else 1,
            self.heads if self.mask.head else 1,
            self.queries if self.is_causal or self.mask.row else 1,
        )

    def part_floats(self, chunks: int) -> int:
        """A chunk's state for a row is its sums, a peak and a weight, padded to 16 bytes."""
        return self.rows * chunks * (self.value_size + 4)

    def parts(self, blocks: int, residents: int, tile: int) -> int:
        """Among how many blocks a row's keys go: one, or one for each chunk. The bits are the same.

        Unsplit, there would be `blocks` of which the card runs `residents` at once.
        """
        chunks = ceil_div(self.seen_keys, CHUNK)

        def cost(count: int, keys: int) -> int:
            return ceil_div(count, residents) * (ceil_div(keys, tile) + _START_COST)

        pays = cost(blocks * chunks, CHUNK) + _MERGE_COST < cost(blocks, self.seen_keys)
        return chunks if pays and 4 * self.part_floats(chunks) <= _MOST_PART_BYTES else 1


def _matrices(tensor: torch.Tensor, shape: tuple[int, ...]) -> Matrices:
    *outer, column = broadcast_strides(tensor, shape)
    column = 1 if shape[-1] == 1 else column
    lanes = VECTOR_BYTES // tensor.element_size()
    is_aligned = misalignment(tensor) == 0 and all(stride % lanes == 0 for stride in outer)
    return Matrices(outer[0], outer[1], outer[2], column, column == 1 and is_aligned)


def describe(
    results: tuple[torch.Tensor, torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float,
    is_causal: bool,
    widen: bool,
) -> AttentionProblem:
    out = results[0]
    (batches, heads, queries, key_size), (_, key_heads, keys, value_size) = q.shape, v.shape
    return AttentionProblem(
        dtype=q.dtype,
        out_dtype=out.dtype,
        batches=batches,
        heads=heads,
        key_heads=key_heads,
        queries=queries,
        keys=keys,
        key_size=key_size,
        value_size=value_size,
        q=_matrices(q, q.shape),
        k=_matrices(k, k.shape),
        v=_matrices(v, v.shape),
        out=_matrices(out, out.shape),
        mask=None if mask is None else _matrices(mask, (batches, heads, queries, keys)),
        mask_dtype=None if mask is None else mask.dtype,
        is_causal=is_causal,
    )
