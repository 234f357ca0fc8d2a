"""Attention as sizes and strides, and the choices that both back ends make alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.core.errors import Unsupported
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


class Indices(NamedTuple):
    """An int32 or int64 tensor of one axis or two. The kernels read each entry's low 32 bits."""

    #: The entries in a row.
    size: int
    #: Strides, in 32-bit words; 0 along an axis that is absent or broadcast.
    row: int
    step: int


class Band(NamedTuple):
    """The keys that a query may see to the left and right of its diagonal; -1 for all."""

    left: int = -1
    right: int = -1
    #: Whether the diagonal ends at a sequence's last key. Otherwise it starts at the first.
    lower_right: bool = False

    @staticmethod
    def of(is_causal: int, lower_right: int, window_left: int, window_right: int) -> "Band":
        """From the op's options. A window that no tensor could fill is as good as none."""
        left, right = (-1 if size >= 1 << 30 else size for size in (window_left, window_right))
        return Band(left, 0 if is_causal else right, bool(lower_right))

    @property
    def has_bound(self) -> bool:
        return self.left >= 0 or self.right >= 0


class MaskProblem(NamedTuple):
    """A scan of a mask, which finds the keys that each of its rows sees."""

    mask: Matrices
    dtype: torch.dtype
    #: The batches, heads and rows in which what the mask shows may differ.
    shape: tuple[int, ...]
    keys: int
    band: Band
    seqused_k: Indices | None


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
    band: Band
    #: Whether the call brings its mask's extents.
    has_extents: bool
    has_softcap: bool
    sinks_dtype: torch.dtype | None
    sinks_step: int
    cu_seqlens_q: Indices | None
    cu_seqlens_k: Indices | None
    seqused_k: Indices | None
    block_table: Indices | None
    positions: Indices | None
    #: The first axis of `k` and `v`. With a block table that is the pages, each of `keys` rows.
    key_batches: int

    @property
    def is_causal(self) -> bool:
        return self.band == Band(right=0)

    def refuse_what_no_kernel_takes(self) -> None:
        indices = self.cu_seqlens_q, self.seqused_k, self.block_table, self.positions
        has_window = self.band.has_bound and not self.is_causal
        if any(indices) or has_window or self.has_softcap or self.sinks_dtype:
            raise Unsupported("its attention takes no lengths, pages, windows, sinks or soft cap")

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
            self.batches if self.mask.batch or self.seqused_k else 1,
            self.heads if self.mask.head else 1,
            self.queries if self.band.has_bound or self.mask.row else 1,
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


def indices(tensor: torch.Tensor | None) -> Indices | None:
    if tensor is None:
        return None
    words = tensor.element_size() // 4
    row = tensor.stride(0) if tensor.dim() == 2 and tensor.shape[0] > 1 else 0
    return Indices(tensor.shape[-1], row * words, tensor.stride(-1) * words)


def describe(
    results: tuple[torch.Tensor, torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    extents: torch.Tensor | None,
    sinks: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    seqused_k: torch.Tensor | None,
    block_table: torch.Tensor | None,
    positions: torch.Tensor | None,
    *,
    scale: float,
    widen: bool,
    softcap: float,
    **band: int,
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
        band=Band.of(**band),
        has_extents=extents is not None and extents.is_contiguous() and not misalignment(extents),
        has_softcap=softcap != 0,
        sinks_dtype=None if sinks is None else sinks.dtype,
        sinks_step=0 if sinks is None else sinks.stride(0),
        cu_seqlens_q=indices(cu_seqlens_q),
        cu_seqlens_k=indices(cu_seqlens_k),
        seqused_k=indices(seqused_k),
        block_table=indices(block_table),
        positions=indices(positions),
        key_batches=k.shape[0],
    )
