"""What both back ends mean by an aligned matrix, and how they pad a packed copy. All in bytes."""

from pmpp.core.geometry import VECTOR_BYTES, round_up

#: Rows that start on a cache line load faster, but padding would dwarf a short row.
LINE_BYTES, LONG_ROW_BYTES = 128, 2048


def rows_start_aligned(misalignment: int, *strides: int, alignment: int = VECTOR_BYTES) -> bool:
    """Whether every row that these strides reach starts on a multiple of `alignment`."""
    return all(step % alignment == 0 for step in (misalignment, *strides))


def is_whole_vectors(row_bytes: int) -> bool:
    """Whether an aligned row also ends on a vector boundary.

    A TMA store writes all of a last vector. `cp.async` can read part of one, but compute-sanitizer
    counts all of it, and stops a kernel where a tensor's memory ends there.
    """
    return row_bytes % VECTOR_BYTES == 0


def packed_pitch(row_bytes: int) -> int:
    return round_up(row_bytes, LINE_BYTES if row_bytes >= LONG_ROW_BYTES else VECTOR_BYTES)
