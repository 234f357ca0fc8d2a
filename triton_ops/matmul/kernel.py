"""The persistent kernel of every product: dense, gated, and grouped along M or K."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul import scheduler
from pmpp.triton_ops.matmul.epilogue import activate, epilogue
from pmpp.triton_ops.matmul.mainloop import mainloop
from pmpp.triton_ops.matmul.tiles import batch_index, decode, device_function, pdl_wait, store_tile


@device_function
def _zero_rows(out, layout, first, m, n, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Clears the rows from `first` on. The programs share the work."""
    tiles_n = tl.cdiv(n, COLS)
    for tile in range(tl.program_id(0), tl.cdiv(m - first, ROWS) * tiles_n, tl.num_programs(0)):
        origin = first + tile // tiles_n * ROWS, tile % tiles_n * COLS
        store_tile(tl.zeros((ROWS, COLS), tl.float32), out, layout, (0,), 0, origin, (m, n))


@triton.jit(do_not_specialize_on_alignment=range(9))
def matmul_kernel(
    a, b, b2, out, bias, residual, gate_out, up_out, offsets,
    a_layout, b_layout, b2_layout, out_layout, bias_layout, residual_layout, sizes,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, GROUPED: tl.constexpr, WINDOW: tl.constexpr,
    ONE_WINDOW: tl.constexpr, METHOD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_N2: tl.constexpr, BLOCK_K: tl.constexpr, STORE_N: tl.constexpr, GROUP_M: tl.constexpr,
    FLATTEN: tl.constexpr, SPLIT_K: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
    ZERO_SIGN: tl.constexpr, INT64: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes tiles of `out`, summing K in order.

    `sizes` is M, N, K, the split-K slices, the K blocks in each, the tiles, the stride of
    `offsets`, and the batch. With `SPLIT_K`, `out` has a plane for each slice.

    `b2` feeds a second accumulator. If `GATED` it is the up weight, and `gate_out` and `up_out` may
    take the two products for backward. Otherwise it is `b`, and widens the tile by `BLOCK_N2`.

    `GROUPED` is "m" or "k", the axis that `offsets` divides, and the batch is then the groups.
    Along M, a program holds the row ranges of `WINDOW` groups in registers, and finds its tiles
    among them. A tile loads past its group's end, but stores only its own rows.
    """
    pdl_wait(PDL)
    m, n, k = decode(sizes[0], INT64), decode(sizes[1], INT64), decode(sizes[2], INT64)
    splits = decode(sizes[3], INT64) if SPLIT_K else 1
    slice_blocks, num_tiles = decode(sizes[4], False), decode(sizes[5], False)
    stride, num_groups = decode(sizes[6], True), decode(sizes[len(sizes) - 1], False)
    TILE_N: tl.constexpr = BLOCK_N if GATED else BLOCK_N + BLOCK_N2
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, TILE_N)
    tl.assume(slice_blocks > 0)

    rows_done = tl.zeros((), tl.int32)
    for window in range(0, 1 if ONE_WINDOW else num_groups, WINDOW):
        if GROUPED == "m":
            groups = window + tl.arange(0, WINDOW)
            starts, ends = scheduler.group_rows(
                offsets, stride, groups, num_groups, rows_done, m.to(tl.int32)
            )
            tiles = tl.cdiv(ends - starts, BLOCK_M) * tiles_n.to(tl.int32)
            tile_ends = tl.cumsum(tiles, 0)
            num_tiles, rows_done = tl.sum(tiles, 0), tl.max(ends, 0)

        # Along K a program has one tile. Saying so removes the loop, and the registers it holds.
        program = tl.program_id(0)
        end, step = (program + 1, 1) if GROUPED == "k" else (num_tiles, tl.num_programs(0))
        for tile_id in tl.range(program, end, step, flatten=FLATTEN):
            if GROUPED == "m":
                matrix, m_start, m_end, first_tile = scheduler.find_group(
                    tile_id, groups, starts, ends, tile_ends - tiles, tile_ends
                )
                _, split, tile_m, tile_n = scheduler.tile_position(
                    tile_id - first_tile, tl.cdiv(m_end - m_start, BLOCK_M), tiles_n.to(tl.int32),
                    1, GROUP_M,
                )  # fmt: skip
            else:
                m_start, m_end = 0, m
                matrix, split, tile_m, tile_n = scheduler.tile_position(
                    tile_id, tiles_m, tiles_n, splits, GROUP_M
                )
            k_start, k_end, k_blocks = split * slice_blocks * BLOCK_K, k, slice_blocks
            if GROUPED == "k":
                k_start, k_end = scheduler.group_k_range(offsets, stride, matrix, k.to(tl.int32))
                k_blocks = tl.cdiv(k_end - k_start, BLOCK_K)
            elif SPLIT_K:  # The last slice may be shorter.
                k_blocks = tl.minimum(slice_blocks, tl.cdiv(k - k_start, BLOCK_K).to(tl.int32))

            index = batch_index(matrix, sizes[7:], INT64)
            row, column = m_start + tile_m * BLOCK_M, tile_n * TILE_N
            accs = mainloop(
                a, b, b2, a_layout, b_layout, b2_layout, index, row, column,
                column if GATED else column + BLOCK_N, (m_end, n, k_end), k_start, k_blocks, METHOD,
                BLOCK_M, BLOCK_N, BLOCK_N2, BLOCK_K, ZERO_SIGN, CHUNK, LEVELS,
            )  # fmt: skip
            if GATED:
                for i in tl.static_range(0 if gate_out is None else 2):
                    epilogue(
                        accs[i], up_out if i else gate_out, out_layout, None, None, None, None,
                        index, 0, (row, column), (m_end, n), None, STORE_N,
                    )  # fmt: skip
                accs = (activate(accs[0], ACTIVATION) * accs[1],)
            for i in tl.static_range(len(accs)):
                epilogue(
                    accs[i], out, out_layout, bias, bias_layout, residual, residual_layout, index,
                    split, (row, column + i * BLOCK_N), (m_end, n), None if GATED else ACTIVATION,
                    STORE_N,
                )  # fmt: skip

    if GROUPED == "m":
        _zero_rows(out, out_layout, rows_done, m, n, 16, STORE_N)
        if gate_out is not None:
            _zero_rows(gate_out, out_layout, rows_done, m, n, 16, STORE_N)
            _zero_rows(up_out, out_layout, rows_done, m, n, 16, STORE_N)
