"""The persistent kernel of a product whose rows come in groups, or that is gated, or both."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.epilogue import activate, finish_tile
from pmpp.triton_ops.matmul.product import locate, sum_tile
from pmpp.triton_ops.matmul.tiles import (
    device_function,
    pdl_wait,
    reveal,
    store_tile,
)


@triton.jit
def _later(start, end, other_start, other_end):
    return tl.maximum(start, other_start), tl.maximum(end, other_end)


@triton.jit
def _add(group, start, end, first, other_group, other_start, other_end, other_first):
    return group + other_group, start + other_start, end + other_end, first + other_first


@device_function
def _read_spans(offsets, stride, group, groups, floor, m):
    """The first and end rows of each of `group`. None lies before `floor` or past `m`."""
    before = tl.load(offsets + (group - 1) * stride, (group > 0) & (group <= groups), other=0)
    given = tl.load(offsets + group * stride, group < groups, other=0)
    starts, ends = tl.associative_scan((before, tl.maximum(before, given)), 0, _later)
    return tl.minimum(tl.maximum(starts, floor), m), tl.minimum(tl.maximum(ends, floor), m)


@device_function
def _zero_rows(
    out, strides, sizes, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUT: tl.constexpr,
    WIDE: tl.constexpr,
):  # fmt: skip
    """Clears the rows from `first` on, shared among the programs."""
    m, n = reveal(sizes[0], WIDE), reveal(sizes[1], WIDE)
    across = tl.cdiv(n, COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(m - first, ROWS) * across, tl.num_programs(0)):
        corner = first + tile // across * ROWS, tile % across * COLUMNS
        zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
        store_tile(zeros, out, strides, sizes, 0, 0, corner, (m, n), OUT, WIDE)


@triton.jit(do_not_specialize_on_alignment=["a", "b", "up", "offsets", "bias", "out"])
def grouped_kernel(
    a, b, up, offsets, bias, out, gate_sums, up_sums,
    a_strides, b_strides, up_strides, bias_strides, out_strides, sizes,
    A: tl.constexpr, B: tl.constexpr, UP: tl.constexpr, BIAS: tl.constexpr, OUT: tl.constexpr,
    ACTIVATION: tl.constexpr, METHOD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STORE_N: tl.constexpr, GROUP_M: tl.constexpr, WINDOW: tl.constexpr,
    ONE_WINDOW: tl.constexpr, OVERLAP: tl.constexpr, ZERO_SIGN: tl.constexpr, WIDE: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Each program walks tiles of `BLOCK_M` by `BLOCK_N`, which start afresh in each group.

    `sizes` is M, N, K, the blocks of K, the matrices or groups, the stride of `offsets`, and the
    batch. Every program holds `WINDOW` groups' rows in registers and finds its tiles among them.
    A tile reads on past its group's end, and stores only its own rows.
    """
    pdl_wait(DEPENDENT)
    m, n, k = reveal(sizes[0], WIDE), reveal(sizes[1], WIDE), reveal(sizes[2], WIDE)
    blocks, count = reveal(sizes[3], False), reveal(sizes[4], False)
    across = tl.cdiv(n, BLOCK_N).to(tl.int32)
    tl.assume(blocks > 0)

    zero = tl.zeros((), tl.int32)
    covered = zero
    for window in range(0, 1 if ONE_WINDOW else count, WINDOW):
        if offsets is None:
            works = tl.cdiv(m, BLOCK_M) * across * count
        else:
            groups = window + tl.arange(0, WINDOW)
            starts, ends = _read_spans(
                offsets, reveal(sizes[5], True), groups, count, covered, m.to(tl.int32)
            )
            tiles = tl.cdiv(ends - starts, BLOCK_M) * across
            lasts = tl.cumsum(tiles, 0)
            works, covered = tl.sum(tiles, 0), tl.max(ends, 0)

        for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=OVERLAP):
            if offsets is None:
                start, end = 0, m
                matrix, _, down, right = locate(work, tl.cdiv(m, BLOCK_M), across, 1, GROUP_M)
            else:
                here = ((lasts - tiles <= work) & (work < lasts)).to(tl.int32)
                matrix, start, end, first = tl.reduce(
                    (here * groups, here * starts, here * ends, here * (lasts - tiles)), 0, _add
                )
                height = tl.cdiv(end - start, BLOCK_M)
                _, _, down, right = locate(work - first, height, across, 1, GROUP_M)
            row, column = start + down * BLOCK_M, right * BLOCK_N
            sums = sum_tile(
                a, b, up, a_strides, b_strides, up_strides, sizes, matrix, row, column, column,
                (end, n, k), zero, blocks, A, B, UP, METHOD, BLOCK_M, BLOCK_N,
                0 if up is None else BLOCK_N, BLOCK_K, ZERO_SIGN, WIDE, CHUNK, LEVELS,
            )  # fmt: skip

            own = (-1 - end,) + sizes[1:]  # noqa: RUF005 (Triton cannot unpack)
            if gate_sums is not None:
                for i in tl.static_range(2):
                    finish_tile(
                        sums[i], up_sums if i else gate_sums, None, None, out_strides, None, None,
                        own, matrix, 0, row, column, OUT, 0, 0, None, STORE_N, WIDE,
                    )  # fmt: skip
            total = sums[0] if up is None else activate(sums[0], ACTIVATION) * sums[len(sums) - 1]
            finish_tile(
                total, out, bias, None, out_strides, bias_strides, None, own, matrix, 0, row,
                column, OUT, BIAS, 0, ACTIVATION if up is None else None, STORE_N, WIDE,
            )  # fmt: skip

    if offsets is not None:
        _zero_rows(out, out_strides, sizes, covered, 16, STORE_N, OUT, WIDE)
        if gate_sums is not None:
            _zero_rows(gate_sums, out_strides, sizes, covered, 16, STORE_N, OUT, WIDE)
            _zero_rows(up_sums, out_strides, sizes, covered, 16, STORE_N, OUT, WIDE)
