"""The main loop over K, in each of the arithmetics that `configs.method_of` names."""

import triton.language as tl

from pmpp.triton_ops.matmul.epilogue import RADIX
from pmpp.triton_ops.matmul.pack import split_bf16x3
from pmpp.triton_ops.matmul.tiles import INTERPRETED, device_function, load_tile, to_fp32


@device_function
def _dot(a, b, acc, IEEE: tl.constexpr = False):
    if INTERPRETED:
        a, b = to_fp32(a), to_fp32(b)
    return tl.dot(a, b, acc, input_precision="ieee" if IEEE else "tf32")


@device_function
def _load_planes(
    base, layout, index, origin, extent, ROWS: tl.constexpr, COLS: tl.constexpr,
    METHOD: tl.constexpr,
):  # fmt: skip
    """One tile, or the three of a bf16x3 split, as a tuple. An fp32 operand is split here."""
    planes = (load_tile(base, layout, index, 0, origin, extent, ROWS, COLS),)
    IS_UNSPLIT: tl.constexpr = METHOD == "bf16x3" and planes[0].dtype == tl.float32
    for plane in tl.static_range(1, 3 if METHOD == "bf16x3" and not IS_UNSPLIT else 1):
        planes += (load_tile(base, layout, index, plane, origin, extent, ROWS, COLS),)  # type: ignore[assignment]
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
def mainloop(
    a, b, b2, a_layout, b_layout, b2_layout, index, row, column, column2, extent, start, k_blocks,
    METHOD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_N2: tl.constexpr,
    BLOCK_K: tl.constexpr, ZERO_SIGN: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """A tile's accumulators over `k_blocks` from `start` on. `extent` is M, N and K.

    Gives a tuple of one tile or, with `b2`, of two that share their rows of `a`. With `LEVELS`,
    from `configs.levels_of`, it recurses to reduce the chunks of K within the CTA.
    """
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    acc2 = acc if b2 is None else tl.zeros((BLOCK_M, BLOCK_N2), tl.float32)
    if LEVELS == 0:
        m, n, k = extent
        state, state2 = (acc, acc), (acc2, acc2)
        for k_block in range(k_blocks):
            at = start + k_block * BLOCK_K
            a_tile = _load_planes(a, a_layout, index, (row, at), (m, k), BLOCK_M, BLOCK_K, METHOD)
            b_tile = _load_planes(
                b, b_layout, index, (at, column), (k, n), BLOCK_K, BLOCK_N, METHOD
            )
            if b2 is not None:
                b2_tile = _load_planes(
                    b2, b2_layout, index, (at, column2), (k, n), BLOCK_K, BLOCK_N2, METHOD
                )
                state2 = _accumulate(a_tile, b2_tile, state2, METHOD)
            state = _accumulate(a_tile, b_tile, state, METHOD)
        acc, acc2 = _finalize(state, METHOD, ZERO_SIGN), _finalize(state2, METHOD, ZERO_SIGN)
    else:
        STEP: tl.constexpr = CHUNK * RADIX ** (LEVELS - 1) // BLOCK_K
        for first in range(0, k_blocks, STEP):
            parts = mainloop(
                a, b, b2, a_layout, b_layout, b2_layout, index, row, column, column2, extent,
                start + first * BLOCK_K, tl.minimum(k_blocks - first, STEP), METHOD, BLOCK_M,
                BLOCK_N, BLOCK_N2, BLOCK_K, False, CHUNK, LEVELS - 1,
            )  # fmt: skip
            acc += parts[0]
            if b2 is not None:
                acc2 += parts[1]
    return (acc,) if b2 is None else (acc, acc2)


@device_function
def _finalize(state, METHOD: tl.constexpr, ZERO_SIGN: tl.constexpr):
    """Ends a sum as a K block of zeros would, so that padding K with zeros changes no bit."""
    acc, carry = state
    if METHOD == "bf16x3":
        acc += tl.where(tl.abs(carry) < float("inf"), carry, 0.0)
    return acc + 0.0 if ZERO_SIGN else acc  # A sum that underflowed to -0 becomes +0.
