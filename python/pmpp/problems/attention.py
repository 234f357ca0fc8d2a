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
#: Split-KV's partial results may take this many bytes, or else this share of those of K and V.
_MAX_PARTIAL_BYTES, _MAX_PARTIAL_SHARE = 32 << 20, 1 / 8
#: The most queries that a CTA takes at a time.
_MAX_BLOCK_QUERIES = 128
#: With this many keys for each query, a batch is mostly decode.
_DECODE_KEYS = 32
#: The kernels index tokens in 32 bits, and add two such indices.
_MAX_TOKENS, _MAX_SLOTS = 1 << 29, 1 << 30
#: The most columns of V in one launch. The accumulators of more would not fit in registers.
VALUE_COLUMNS = 256
#: The op's index tensors, in the order of its schema.
INDICES = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "positions")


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

    @property
    def words(self) -> int:
        return extents_words(self.shape, self.keys)

    @property
    def scratch_words(self) -> int:
        """A note of two words for each row, a place for each key, and a counter for each matrix."""
        batches, heads, rows = self.shape
        return batches * heads * (2 * rows + self.keys + 1)


def extents_words(shape: tuple[int, ...], keys: int) -> int:
    """The 32-bit words of a scan's result: an extent and a span for each row, and the key lists."""
    batches, heads, rows = shape
    return batches * heads * (8 * rows + keys)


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

    def require_small_indices(self) -> None:
        tokens = max(self.batches * self.queries, self.capacity)
        if tokens > _MAX_TOKENS or (self.block_table and self.key_batches * self.keys > _MAX_SLOTS):
            raise Unsupported(f"its attention takes at most {_MAX_TOKENS} tokens")

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.key_heads

    @property
    def rows(self) -> int:
        return self.batches * self.heads * self.queries

    @property
    def sequences(self) -> int:
        return self.cu_seqlens_q.size - 1 if self.cu_seqlens_q else self.batches

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.keys * (self.block_table.size if self.block_table else 1)

    @property
    def seen_keys(self) -> int:
        """The most keys that a block of queries can span."""
        (left, right, lower_right), keys = self.band, self.capacity
        if self.mask or right < 0:
            return keys
        if left >= 0:
            keys = min(keys, left + right + min(self.queries, _MAX_BLOCK_QUERIES))
        return keys if lower_right else min(keys, self.queries + right)

    @property
    def chunks(self) -> int:
        """The most chunks that those keys touch. After a window has slid, they start anywhere."""
        lead = CHUNK - 1 if self.positions or self.band.left >= 0 else 0
        reach = self.seen_keys + lead
        return ceil_div(reach if self.positions else min(reach, self.capacity), CHUNK)

    @property
    def value_slices(self) -> list[tuple[int, int]]:
        """For each launch, its first column of V and its number of columns."""
        starts = range(0, self.value_size, VALUE_COLUMNS)
        return [(start, min(self.value_size - start, VALUE_COLUMNS)) for start in starts]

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

    @property
    def scan(self) -> MaskProblem:
        assert self.mask is not None and self.mask_dtype is not None
        return MaskProblem(
            self.mask, self.mask_dtype, self.mask_shape, self.keys, self.band, self.seqused_k
        )

    def partial_floats(self, chunks: int) -> int:
        """Each row and chunk has its accumulators, `row_max` and `row_sum`, padded to 16 bytes."""
        return self.rows * chunks * (min(self.value_size, VALUE_COLUMNS) + 4)

    def num_splits(self, ctas: int, wave: int, tile: int) -> int:
        """The split-KV splits: one, or one for each chunk. The bits are the same.

        Unsplit, there would be `ctas` CTAs, of which the card runs `wave` at once.
        """

        def cost(count: int, keys: int) -> int:
            return ceil_div(count, wave) * (ceil_div(keys, tile) + _CTA_COST)

        keys, all_keys = self.seen_keys, self.capacity * self.sequences
        if self.cu_seqlens_k:
            all_keys = self.capacity * self.batches
            keys = min(keys, ceil_div(all_keys, self.sequences))
        pays = cost(ctas * ceil_div(keys, CHUNK), CHUNK) + _COMBINE_COST < cost(ctas, keys)
        # Unsplit, a step of decode over sequences of unknown lengths would wait for the longest.
        if self.cu_seqlens_q or self.block_table:
            pays |= (
                self.seen_keys > 2 * CHUNK
                and all_keys >= _DECODE_KEYS * self.batches * self.queries
            )
        kv_bytes = (
            min(all_keys, self.key_batches * self.keys) * self.key_heads * self.dtype.itemsize
        )
        kv_bytes *= self.key_size + self.value_size
        limit = max(_MAX_PARTIAL_BYTES, kv_bytes * _MAX_PARTIAL_SHARE)
        return self.chunks if pays and 4 * self.partial_floats(self.chunks) <= limit else 1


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


def index_strides(indices: Indices | None) -> tuple[int, int]:
    return (indices.row, indices.step) if indices else (0, 0)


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
