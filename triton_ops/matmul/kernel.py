"""The persistent matmul kernel."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.epilogue import RADIX, epilogue
from pmpp.triton_ops.matmul.pack import split_bf16x3
from pmpp.triton_ops.matmul.tiles import (
    INTERPRETED,
    decode,
    device_function,
    load_tile,
    pdl_wait,
    to_fp32,
)


@device_function
def _dot(a, b, acc, IEEE: tl.constexpr = False):
    if INTERPRETED:
        a, b = to_fp32(a), to_fp32(b)
    return tl.dot(a, b, acc, input_precision="ieee" if IEEE else "tf32")


@device_function
def _load_planes(
    base, strides, sizes, matrix, origin, extent, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACCESS: tl.constexpr, METHOD: tl.constexpr, INT64: tl.constexpr,
):  # fmt: skip
    """One tile, or the three of a bf16x3 split, as a tuple. An fp32 operand is split here."""
    planes = (
        load_tile(base, strides, sizes, matrix, 0, origin, extent, ROWS, COLUMNS, ACCESS, INT64),
    )
    IS_UNSPLIT: tl.constexpr = METHOD == "bf16x3" and planes[0].dtype == tl.float32
    for plane in tl.static_range(1, 3 if METHOD == "bf16x3" and not IS_UNSPLIT else 1):
        planes += (  # type: ignore[assignment]
            load_tile(
                base, strides, sizes, matrix, plane, origin, extent, ROWS, COLUMNS, ACCESS, INT64
            ),
        )
    return split_bf16x3(planes[0]) if IS_UNSPLIT else planes


@device_function
def _accumulate(a, b, state, METHOD: tl.constexpr):
    """Adds one K block's product. `state` is the accumulator and bf16x3's Kahan compensation."""
    acc, carry = state
    if METHOD == "bf16x3":
        # Tensor cores truncate, so the smallest terms go first, and apart from the accumulator.
        part = _dot(a[2], b[0], _dot(a[0], b[2], _dot(a[1], b[1], carry * 65536.0)))
        part = _dot(a[1], b[0], _dot(a[0], b[1], part * (1 / 256)))
        # Infinity times a zero component is NaN, and so is an infinite accumulator's carry. The
        # clamp drops those, so that hi * hi and the accumulator decide the result.
        LARGEST: tl.constexpr = 3.4028234663852886e38
        part = tl.minimum(tl.maximum(part, -LARGEST), LARGEST) * (1 / 256)
        part = _dot(a[0], b[0], part)
        rounded = acc + part
        return rounded, part - (rounded - acc)
    else:
        return _dot(a[0], b[0], acc, METHOD == "fma"), carry


@device_function
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@device_function
def mainloop(
    a, b, b_side, a_strides, b_strides, side_strides, sizes, matrix, row, column, side_column,
    extent, start, k_blocks, A: tl.constexpr, B: tl.constexpr, SIDE: tl.constexpr,
    METHOD: tl.constexpr, BLOCK_M: tl.constexpr, MAIN_N: tl.constexpr, SIDE_N: tl.constexpr,
    BLOCK_K: tl.constexpr, ZERO_SIGN: tl.constexpr, INT64: tl.constexpr, CHUNK: tl.constexpr = 0,
    LEVELS: tl.constexpr = 0,
):  # fmt: skip
    """A tile's accumulators over `k_blocks` from `start` on. `extent` is M, N and K.

    Gives a tuple of one tile or, with `SIDE_N`, of two that share their rows of `a`. With `LEVELS`,
    from `configs.levels_of`, it recurses to reduce the chunks of K within the CTA.
    """
    if LEVELS == 0:
        m, n, k = extent
        main = _zeros(BLOCK_M, MAIN_N)
        if SIDE_N:
            side = _zeros(BLOCK_M, SIDE_N)
        for k_block in range(k_blocks):
            at = start + k_block * BLOCK_K
            a_tile = _load_planes(
                a, a_strides, sizes, matrix, (row, at), (m, k), BLOCK_M, BLOCK_K, A, METHOD, INT64
            )
            b_tile = _load_planes(
                b, b_strides, sizes, matrix, (at, column), (k, n), BLOCK_K, MAIN_N, B, METHOD, INT64
            )
            if SIDE_N:
                side_tile = _load_planes(
                    b_side, side_strides, sizes, matrix, (at, side_column), (k, n), BLOCK_K, SIDE_N,
                    SIDE, METHOD, INT64,
                )  # fmt: skip
                side = _accumulate(a_tile, side_tile, side, METHOD)
            main = _accumulate(a_tile, b_tile, main, METHOD)
        accs = (_finalize(main, METHOD, ZERO_SIGN),)
        if SIDE_N:
            accs += (_finalize(side, METHOD, ZERO_SIGN),)  # type: ignore[assignment]
        return accs
    else:
        STEP: tl.constexpr = CHUNK * RADIX ** (LEVELS - 1) // BLOCK_K
        main = tl.zeros((BLOCK_M, MAIN_N), tl.float32)
        if SIDE_N:
            side = tl.zeros((BLOCK_M, SIDE_N), tl.float32)
        for first in range(0, k_blocks, STEP):
            parts = mainloop(
                a, b, b_side, a_strides, b_strides, side_strides, sizes, matrix, row, column,
                side_column, extent, start + first * BLOCK_K, tl.minimum(k_blocks - first, STEP), A,
                B, SIDE, METHOD, BLOCK_M, MAIN_N, SIDE_N, BLOCK_K, False, INT64, CHUNK, LEVELS - 1,
            )  # fmt: skip
            main += parts[0]
            if SIDE_N:
                side += parts[1]
        return (main, side) if SIDE_N else (main,)


@device_function
def _finalize(state, METHOD: tl.constexpr, ZERO_SIGN: tl.constexpr):
    """Ends a sum as a K block of zeros would, so that padding K with zeros changes no bit."""
    acc, carry = state
    if METHOD == "bf16x3":
        acc += tl.where(tl.abs(carry) < float("inf"), carry, 0.0)
    return acc + 0.0 if ZERO_SIGN else acc  # A sum that underflowed to -0 becomes +0.


@device_function
def tile_position(tile_id, tiles_m, tiles_n, splits, GROUP_M: tl.constexpr):
    """The tile scheduler: a tile's matrix, split-K slice, row and column, by raster groups."""
    layer, tile = tile_id // (tiles_m * tiles_n), tile_id % (tiles_m * tiles_n)
    first_row = tile // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first_row, GROUP_M)
    in_group = tile - first_row * tiles_n
    return layer // splits, layer % splits, first_row + in_group % height, in_group // height


@triton.jit(do_not_specialize_on_alignment=["a", "b", "b_side", "out", "bias", "residual"])
def matmul_kernel(
    a, b, b_side, out, bias, residual,
    a_strides, b_strides, out_strides, bias_strides, residual_strides, sizes,
    A: tl.constexpr, B: tl.constexpr, OUT: tl.constexpr, BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr, ACTIVATION: tl.constexpr, METHOD: tl.constexpr,
    BLOCK_M: tl.constexpr, MAIN_N: tl.constexpr, SIDE_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STORE_N: tl.constexpr, GROUP_M: tl.constexpr, FLATTEN: tl.constexpr, SPLIT_K: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, ZERO_SIGN: tl.constexpr, INT64: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes tiles of `BLOCK_M` by `MAIN_N + SIDE_N`, summing K in order.

    `sizes` is M, N, K, the split-K slices, the K blocks in each, the tiles, and the batch. With
    `SPLIT_K`, `out` has a plane for each slice. `b_side` is `b` for tiles `SIDE_N` wide.
    """
    pdl_wait(PDL)
    m, n, k = decode(sizes[0], INT64), decode(sizes[1], INT64), decode(sizes[2], INT64)
    splits = decode(sizes[3], INT64) if SPLIT_K else 1
    k_blocks, num_tiles = decode(sizes[4], False), decode(sizes[5], False)
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, MAIN_N + SIDE_N)
    tl.assume(k_blocks > 0)

    for tile_id in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=FLATTEN):
        matrix, split, tile_m, tile_n = tile_position(tile_id, tiles_m, tiles_n, splits, GROUP_M)
        row, column = tile_m * BLOCK_M, tile_n * (MAIN_N + SIDE_N)
        start = split * k_blocks * BLOCK_K
        count = k_blocks
        if SPLIT_K:  # The last slice may be shorter.
            count = tl.minimum(k_blocks, tl.cdiv(k - start, BLOCK_K).to(tl.int32))
        accs = mainloop(
            a, b, b_side, a_strides, b_strides, b_strides, sizes, matrix, row, column,
            column + MAIN_N, (m, n, k), start, count, A, B, B, METHOD, BLOCK_M, MAIN_N, SIDE_N,
            BLOCK_K, ZERO_SIGN, INT64, CHUNK, LEVELS,
        )  # fmt: skip
        for part in tl.static_range(len(accs)):
            epilogue(
                accs[part], out, bias, residual, out_strides, bias_strides, residual_strides,
                sizes, matrix, split, row, column + part * MAIN_N, OUT, BIAS, RESIDUAL, ACTIVATION,
                STORE_N, INT64,
            )  # fmt: skip
