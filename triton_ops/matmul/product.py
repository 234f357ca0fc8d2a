"""The persistent matmul kernel."""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.epilogue import RADIX, finish_tile
from pmpp.triton_ops.matmul.pack import cut
from pmpp.triton_ops.matmul.tiles import (
    INTERPRETED,
    device_function,
    load_tile,
    pdl_wait,
    reveal,
    widen,
)


@device_function
def _dot(a, b, total, IEEE: tl.constexpr = False):
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee" if IEEE else "tf32")


@device_function
def _load_planes(
    base, strides, sizes, matrix, corner, extent, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACCESS: tl.constexpr, METHOD: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """A tuple of one tile, or of the three pieces of an fp32 one, which may come uncut."""
    planes = (
        load_tile(base, strides, sizes, matrix, 0, corner, extent, ROWS, COLUMNS, ACCESS, WIDE),
    )
    IS_UNCUT: tl.constexpr = METHOD == "pieces" and planes[0].dtype == tl.float32
    for plane in tl.static_range(1, 3 if METHOD == "pieces" and not IS_UNCUT else 1):
        planes += (  # type: ignore[assignment]
            load_tile(
                base, strides, sizes, matrix, plane, corner, extent, ROWS, COLUMNS, ACCESS, WIDE
            ),
        )
    return cut(planes[0]) if IS_UNCUT else planes


@device_function
def _accumulate(a, b, sums, METHOD: tl.constexpr):
    """Adds the product of one K block. `sums` is the total, and what pieces lost to rounding."""
    total, carry = sums
    if METHOD == "pieces":
        # Smallest terms first, and apart from the total, because tensor cores truncate.
        part = _dot(a[2], b[0], _dot(a[0], b[2], _dot(a[1], b[1], carry * 65536.0)))
        part = _dot(a[1], b[0], _dot(a[0], b[1], part * (1 / 256)))
        # An infinity times a zero piece is NaN here, and so is an infinite total's carry. Clamped,
        # they leave the answer to hi * hi and the total.
        LARGEST: tl.constexpr = 3.4028234663852886e38
        part = tl.minimum(tl.maximum(part, -LARGEST), LARGEST) * (1 / 256)
        part = _dot(a[0], b[0], part)
        rounded = total + part
        return rounded, part - (rounded - total)
    else:
        return _dot(a[0], b[0], total, METHOD == "fma"), carry


@device_function
def _no_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@device_function
def sum_tile(
    a, b, b_side, a_strides, b_strides, side_strides, sizes, matrix, row, column, side_column,
    extent, start, blocks, A: tl.constexpr, B: tl.constexpr, SIDE: tl.constexpr,
    METHOD: tl.constexpr, BLOCK_M: tl.constexpr, MAIN_N: tl.constexpr, SIDE_N: tl.constexpr,
    BLOCK_K: tl.constexpr, ZERO_SIGN: tl.constexpr, WIDE: tl.constexpr, CHUNK: tl.constexpr = 0,
    LEVELS: tl.constexpr = 0,
):  # fmt: skip
    """The main loop: a tile's sums over `blocks` of K from `start` on. `extent` is M, N and K.

    Gives a tuple of one tile or, with `SIDE_N`, of two that share their rows of `a`. A sum of
    several chunks needs the `LEVELS` of their tree, from `configs.levels_of`.
    """
    if LEVELS == 0:
        return _sum_in_order(
            a, b, b_side, a_strides, b_strides, side_strides, sizes, matrix, row, column,
            side_column, extent, start, blocks, A, B, SIDE, METHOD, BLOCK_M, MAIN_N, SIDE_N,
            BLOCK_K, ZERO_SIGN, WIDE,
        )  # fmt: skip
    else:
        STEP: tl.constexpr = CHUNK * RADIX ** (LEVELS - 1) // BLOCK_K
        main = tl.zeros((BLOCK_M, MAIN_N), tl.float32)
        if SIDE_N:
            side = tl.zeros((BLOCK_M, SIDE_N), tl.float32)
        for first in range(0, blocks, STEP):
            parts = sum_tile(
                a, b, b_side, a_strides, b_strides, side_strides, sizes, matrix, row, column,
                side_column, extent, start + first * BLOCK_K, tl.minimum(blocks - first, STEP), A,
                B, SIDE, METHOD, BLOCK_M, MAIN_N, SIDE_N, BLOCK_K, False, WIDE, CHUNK, LEVELS - 1,
            )  # fmt: skip
            main += parts[0]
            if SIDE_N:
                side += parts[1]
        return (main, side) if SIDE_N else (main,)


@device_function
def _sum_in_order(
    a, b, b_side, a_strides, b_strides, side_strides, sizes, matrix, row, column, side_column,
    extent, start, blocks, A: tl.constexpr, B: tl.constexpr, SIDE: tl.constexpr,
    METHOD: tl.constexpr, BLOCK_M: tl.constexpr, MAIN_N: tl.constexpr, SIDE_N: tl.constexpr,
    BLOCK_K: tl.constexpr, ZERO_SIGN: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    m, n, k = extent
    main = _no_sums(BLOCK_M, MAIN_N)
    if SIDE_N:
        side = _no_sums(BLOCK_M, SIDE_N)
    for block in range(blocks):
        depth = start + block * BLOCK_K
        left = _load_planes(
            a, a_strides, sizes, matrix, (row, depth), (m, k), BLOCK_M, BLOCK_K, A, METHOD, WIDE
        )
        right = _load_planes(
            b, b_strides, sizes, matrix, (depth, column), (k, n), BLOCK_K, MAIN_N, B, METHOD, WIDE
        )
        if SIDE_N:
            beside = _load_planes(
                b_side, side_strides, sizes, matrix, (depth, side_column), (k, n), BLOCK_K, SIDE_N,
                SIDE, METHOD, WIDE,
            )  # fmt: skip
            side = _accumulate(left, beside, side, METHOD)
        main = _accumulate(left, right, main, METHOD)
    totals = (_settle(main, METHOD, ZERO_SIGN),)
    if SIDE_N:
        totals += (_settle(side, METHOD, ZERO_SIGN),)  # type: ignore[assignment]
    return totals


@device_function
def _settle(sums, METHOD: tl.constexpr, ZERO_SIGN: tl.constexpr):
    """Ends a sum as a block of zeros would, so that any number of those changes nothing."""
    total, carry = sums
    if METHOD == "pieces":
        total += tl.where(tl.abs(carry) < float("inf"), carry, 0.0)
    return total + 0.0 if ZERO_SIGN else total  # A sum that underflowed to -0 becomes +0.


@device_function
def locate(work, down, across, splits, GROUP_M: tl.constexpr):
    """The matrix, split of K, tile row and tile column of a piece of work."""
    layer, tile = work // (down * across), work % (down * across)
    top = tile // (GROUP_M * across) * GROUP_M
    height = tl.minimum(down - top, GROUP_M)
    within = tile - top * across
    return layer // splits, layer % splits, top + within % height, within // height


@triton.jit(do_not_specialize_on_alignment=["a", "b", "b_side", "out", "bias", "residual"])
def product_kernel(
    a, b, b_side, out, bias, residual,
    a_strides, b_strides, out_strides, bias_strides, residual_strides, sizes,
    A: tl.constexpr, B: tl.constexpr, OUT: tl.constexpr, BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr, ACTIVATION: tl.constexpr, METHOD: tl.constexpr,
    BLOCK_M: tl.constexpr, MAIN_N: tl.constexpr, SIDE_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STORE_N: tl.constexpr, GROUP_M: tl.constexpr, OVERLAP: tl.constexpr, SPLIT_K: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, ZERO_SIGN: tl.constexpr, WIDE: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Each program walks tiles of `BLOCK_M` by `MAIN_N + SIDE_N`, summing K in order.

    `sizes` is M, N, K, the splits of K, the K blocks in each, the pieces of work, and the batch.
    With `SPLIT_K`, `out` has a plane for each split. `b_side` is `b` for tiles `SIDE_N` wide.
    """
    pdl_wait(DEPENDENT)
    m, n, k = reveal(sizes[0], WIDE), reveal(sizes[1], WIDE), reveal(sizes[2], WIDE)
    splits = reveal(sizes[3], WIDE) if SPLIT_K else 1
    blocks, works = reveal(sizes[4], False), reveal(sizes[5], False)
    down, across = tl.cdiv(m, BLOCK_M), tl.cdiv(n, MAIN_N + SIDE_N)
    tl.assume(blocks > 0)

    for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=OVERLAP):
        matrix, split, tile_row, tile_column = locate(work, down, across, splits, GROUP_M)
        row, column = tile_row * BLOCK_M, tile_column * (MAIN_N + SIDE_N)
        start = split * blocks * BLOCK_K
        own = tl.minimum(blocks, tl.cdiv(k - start, BLOCK_K).to(tl.int32)) if SPLIT_K else blocks
        totals = sum_tile(
            a, b, b_side, a_strides, b_strides, b_strides, sizes, matrix, row, column,
            column + MAIN_N, (m, n, k), start, own, A, B, B, METHOD, BLOCK_M, MAIN_N, SIDE_N,
            BLOCK_K, ZERO_SIGN, WIDE, CHUNK, LEVELS,
        )  # fmt: skip
        for part in tl.static_range(len(totals)):
            finish_tile(
                totals[part], out, bias, residual, out_strides, bias_strides, residual_strides,
                sizes, matrix, split, row, column + part * MAIN_N, OUT, BIAS, RESIDUAL, ACTIVATION,
                STORE_N, WIDE,
            )  # fmt: skip
