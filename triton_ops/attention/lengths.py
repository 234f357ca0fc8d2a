"""Where a sequence's queries and keys lie, from cumulative lengths, a band and a table of pages.

Queries are counted through the whole batch, row after row. An index tensor comes with its two
strides, in 32-bit words, and whatever it holds is clamped before it is used.
"""

import triton.language as tl

from pmpp.triton_ops.matmul.tiles import device_function


@device_function
def entry(indices, strides, row, index, where=True):
    WORDS: tl.constexpr = indices.dtype.element_ty.primitive_bitwidth // 32
    offset = tl.cast(row, tl.int64) * strides[0] + tl.cast(index, tl.int64) * strides[1]
    return tl.load(indices + offset // WORDS, where).to(tl.int32)


@device_function
def clamp(value, low, high):
    return tl.maximum(tl.minimum(value, high), low)


@device_function
def around(diagonal, left, right, low, high):
    """Those of the keys from `low` to `high` that lie in the band around `diagonal`."""
    return tl.maximum(diagonal - left, low), tl.minimum(diagonal + right + 1, high)


@device_function
def start_of(cu_seqlens, strides, sequence, total):
    return tl.where(sequence == 0, 0, clamp(entry(cu_seqlens, strides, 0, sequence), 0, total))


@device_function
def used_sequences(cu_seqlens, strides, sequences, total):
    """The number of sequences, without the empty ones at the end."""
    end, low, high = start_of(cu_seqlens, strides, sequences, total), 0, sequences
    while low < high:
        middle = (low + high) // 2
        is_used = start_of(cu_seqlens, strides, middle, total) < end
        low, high = tl.where(is_used, middle + 1, low), tl.where(is_used, high, middle)
    return low


@device_function
def first_slot(start, sequence, pack_gqa, BLOCK_M: tl.constexpr):
    """Where a sequence's blocks of rows start. It has room for them and at most one more."""
    return (start.to(tl.int64) * pack_gqa // BLOCK_M).to(tl.int32) + sequence


@device_function
def block_at(slot, cu_seqlens, strides, sequences, total, pack_gqa, BLOCK_M: tl.constexpr):
    """The sequence that has `slot`, its first query and their count, and the slot's first row.

    The queries after the last sequence make up one more.
    """
    low, high = 0, sequences
    while low < high:
        middle = (low + high + 1) // 2
        start = start_of(cu_seqlens, strides, middle, total)
        is_reached = first_slot(start, middle, pack_gqa, BLOCK_M) <= slot
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle - 1)
    first = start_of(cu_seqlens, strides, low, total)
    end = start_of(cu_seqlens, strides, tl.minimum(low + 1, sequences), total)
    row = (slot - first_slot(first, low, pack_gqa, BLOCK_M)) * BLOCK_M
    return low, first, tl.where(low < sequences, end, total) - first, row


@device_function
def keys_of(sequence, cu_seqlens, strides):
    """The sequence's first key and their count."""
    first = tl.maximum(entry(cu_seqlens, strides, 0, sequence), 0)
    return first, tl.maximum(entry(cu_seqlens, strides, 0, sequence + 1), 0) - first


@device_function
def look_up(at, is_seen, batch, pages, holes):
    """The batch entry or page of the keys `at`, their rows there, and whether they are read.

    `pages` describes a block table and `holes` a key list. Each is empty if there is none.
    """
    if len(pages) > 0:
        table, strides, sequence, page_size, count = pages
        batch = entry(table, strides, sequence, at // page_size, is_seen)
        at, is_seen = at % page_size, is_seen & (batch >= 0) & (batch < count)
    if len(holes) > 0:
        key_list, has_holes = holes
        is_listed = tl.where(has_holes, is_seen, False)
        at = tl.where(is_listed, tl.load(key_list + at, is_listed), at)
    return batch, at, is_seen
