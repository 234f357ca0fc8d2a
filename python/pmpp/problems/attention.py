"""Attention as sizes and strides, and the choices that both back ends make alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.geometry import VECTOR_BYTES, broadcast_strides, ceil_div, misalignment

#: A row's online softmax starts afresh at multiples of this many keys, counted from the sequence's
#: first. Shorter chunks spread decode over more CTAs, but cost prefill more rescaling.
CHUNK = 512
#: In units of one tile of keys: a CTA's prologue and epilogue, and the split-KV combine.
_CTA_COST, _COMBINE_COST = 1, 3
#: A bound on split-KV's partial results, which keeps a call's memory near that of its result.
_MAX_PARTIAL_BYTES = 32 << 20


class Matrices(NamedTuple):
    """The strides of a tensor of four axes, in elements; 0 along an axis that is broadcast."""

    batch: int
    head: int
    row: int
    column: int
    #: Whether each row is dense, and starts on a 16-byte boundary.
    has_vectors: bool


class MaskProblem(NamedTuple):
    """A scan of a mask, which finds the keys that each of its rows sees."""

    mask: Matrices
    dtype: torch.dtype
    #: The batches, heads and rows in which what the mask shows may differ.
    shape: tuple[int, ...]
    keys: int
    is_causal: bool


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
    #: Whether the call brings its mask's extents, laid out as the CUDA kernel reads them.
    has_extents: bool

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
        """How many neighbouring heads share their keys and their mask, and so can use PackGQA."""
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

    def partial_floats(self, chunks: int) -> int:
        """Each row and chunk has its accumulators, `row_max` and `row_sum`, padded to 16 bytes."""
        return self.rows * chunks * (self.value_size + 4)

    def num_splits(self, ctas: int, wave: int, tile: int) -> int:
        """The split-KV splits: one, or one for each chunk. The bits are the same.

        Unsplit, there would be `ctas` CTAs, of which the card runs `wave` at once.
        """
        chunks = ceil_div(self.seen_keys, CHUNK)

        def cost(count: int, keys: int) -> int:
            return ceil_div(count, wave) * (ceil_div(keys, tile) + _CTA_COST)

        pays = cost(ctas * chunks, CHUNK) + _COMBINE_COST < cost(ctas, self.seen_keys)
        return chunks if pays and 4 * self.partial_floats(chunks) <= _MAX_PARTIAL_BYTES else 1


def matrices(tensor: torch.Tensor, shape: tuple[int, ...]) -> Matrices:
    *outer, column = broadcast_strides(tensor, shape)
    column = 1 if shape[-1] == 1 else column
    vector = VECTOR_BYTES // tensor.element_size()
    is_aligned = misalignment(tensor) == 0 and all(stride % vector == 0 for stride in outer)
    return Matrices(outer[0], outer[1], outer[2], column, column == 1 and is_aligned)


def describe(
    results: tuple[torch.Tensor, torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    extents: torch.Tensor | None = None,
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
        q=matrices(q, q.shape),
        k=matrices(k, k.shape),
        v=matrices(v, v.shape),
        out=matrices(out, out.shape),
        mask=None if mask is None else matrices(mask, (batches, heads, queries, keys)),
        mask_dtype=None if mask is None else mask.dtype,
        is_causal=is_causal,
        has_extents=extents is not None and extents.is_contiguous() and not misalignment(extents),
    )
