"""The persistent kernel of a product whose rows come in groups, or that is gated, or both."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.epilogue import activate, epilogue
from pmpp.triton_ops.matmul.kernel import mainloop, tile_position
from pmpp.triton_ops.matmul.tiles import (
    decode,
    device_function,
    pdl_wait,
    store_tile,
)


@triton.jit
def _max_pair(start, end, other_start, other_end):
    return tl.maximum(start, other_start), tl.maximum(end, other_end)


@triton.jit
def _add(group, start, end, first, other_group, other_start, other_end, other_first):
    return group + other_group, start + other_start, end + other_end, first + other_first


@device_function
def _group_rows(offsets, stride, group, groups, floor, m):
    """The first and end rows of each of `group`. None lies before `floor` or past `m`."""
    before = tl.load(offsets + (group - 1) * stride, (group > 0) & (group <= groups), other=0)
    given = tl.load(offsets + group * stride, group < groups, other=0)
    starts, ends = tl.associative_scan((before, tl.maximum(before, given)), 0, _max_pair)
    return tl.minimum(tl.maximum(starts, floor), m), tl.minimum(tl.maximum(ends, floor), m)


@device_function
def _zero_rows(
    out, strides, sizes, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUT: tl.constexpr,
    INT64: tl.constexpr,
):  # fmt: skip
    """Clears the rows from `first` on, shared among the programs."""
    m, n = decode(sizes[0], INT64), decode(sizes[1], INT64)
    tiles_n = tl.cdiv(n, COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(m - first, ROWS) * tiles_n, tl.num_programs(0)):
        origin = first + tile // tiles_n * ROWS, tile % tiles_n * COLUMNS
        zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
        store_tile(zeros, out, strides, sizes, 0, 0, origin, (m, n), OUT, INT64)


@triton.jit(do_not_specialize_on_alignment=["a", "b", "up", "offsets", "bias", "out"])
def grouped_kernel(
    a, b, up, offsets, bias, out, gate_out, up_out,
    a_strides, b_strides, up_strides, bias_strides, out_strides, sizes,
    A: tl.constexpr, B: tl.constexpr, UP: tl.constexpr, BIAS: tl.constexpr, OUT: tl.constexpr,
    ACTIVATION: tl.constexpr, METHOD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STORE_N: tl.constexpr, GROUP_M: tl.constexpr, WINDOW: tl.constexpr,
    ONE_WINDOW: tl.constexpr, FLATTEN: tl.constexpr, ZERO_SIGN: tl.constexpr, INT64: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes tiles of `BLOCK_M` by `BLOCK_N`. No tile spans two groups.

    `sizes` is M, N, K, the K blocks, the matrices or groups, the stride of `offsets`, and the
    batch. Every program holds the row ranges of `WINDOW` groups in registers, and finds its tiles
    among them. A tile loads past its group's end, but stores only its own rows. `gate_out` and
    `up_out` get the two products before the activation, for backward.
    """
    pdl_wait(PDL)
    m, n, k = decode(sizes[0], INT64), decode(sizes[1], INT64), decode(sizes[2], INT64)
    k_blocks, count = decode(sizes[3], False), decode(sizes[4], False)
    tiles_n = tl.cdiv(n, BLOCK_N).to(tl.int32)
    tl.assume(k_blocks > 0)

    zero = tl.zeros((), tl.int32)
    covered = zero
    for window in range(0, 1 if ONE_WINDOW else count, WINDOW):
        if offsets is None:
            num_tiles = tl.cdiv(m, BLOCK_M) * tiles_n * count
        else:
            groups = window + tl.arange(0, WINDOW)
            starts, ends = _group_rows(
                offsets, decode(sizes[5], True), groups, count, covered, m.to(tl.int32)
            )
            tiles = tl.cdiv(ends - starts, BLOCK_M) * tiles_n
            tile_ends = tl.cumsum(tiles, 0)
            num_tiles, covered = tl.sum(tiles, 0), tl.max(ends, 0)

        for tile_id in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
            if offsets is None:
                start, end = 0, m
                matrix, _, tile_m, tile_n = tile_position(
                    tile_id, tl.cdiv(m, BLOCK_M), tiles_n, 1, GROUP_M
                )
            else:
                is_mine = ((tile_ends - tiles <= tile_id) & (tile_id < tile_ends)).to(tl.int32)
                matrix, start, end, first = tl.reduce(
                    (
                        is_mine * groups,
                        is_mine * starts,
                        is_mine * ends,
                        is_mine * (tile_ends - tiles),
                    ),
                    0,
                    _add,
                )
                height = tl.cdiv(end - start, BLOCK_M)
                _, _, tile_m, tile_n = tile_position(tile_id - first, height, tiles_n, 1, GROUP_M)
            row, column = start + tile_m * BLOCK_M, tile_n * BLOCK_N
            accs = mainloop(
                a, b, up, a_strides, b_strides, up_strides, sizes, matrix, row, column, column,
                (end, n, k), zero, k_blocks, A, B, UP, METHOD, BLOCK_M, BLOCK_N,
                0 if up is None else BLOCK_N, BLOCK_K, ZERO_SIGN, INT64, CHUNK, LEVELS,
            )  # fmt: skip

            # `sizes` with the group's end, encoded, in place of M.
            clipped = (-1 - end,) + sizes[1:]  # noqa: RUF005 (Triton cannot unpack)
            if gate_out is not None:
                for i in tl.static_range(2):
                    epilogue(
                        accs[i], up_out if i else gate_out, None, None, out_strides, None, None,
                        clipped, matrix, 0, row, column, OUT, 0, 0, None, STORE_N, INT64,
                    )  # fmt: skip
            acc = accs[0] if up is None else activate(accs[0], ACTIVATION) * accs[len(accs) - 1]
            epilogue(
                acc, out, bias, None, out_strides, bias_strides, None, clipped, matrix, 0, row,
                column, OUT, BIAS, 0, ACTIVATION if up is None else None, STORE_N, INT64,
            )  # fmt: skip

    if offsets is not None:
        _zero_rows(out, out_strides, sizes, covered, 16, STORE_N, OUT, INT64)
        if gate_out is not None:
            _zero_rows(gate_out, out_strides, sizes, covered, 16, STORE_N, OUT, INT64)
            _zero_rows(up_out, out_strides, sizes, covered, 16, STORE_N, OUT, INT64)
