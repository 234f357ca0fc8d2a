"""`activation(sum + bias) + residual` on a tile, and the kernel that adds up partial sums.

Kernels that use this are compiled without FMA contraction, which could differ between tiles.
"""

import triton
import triton.language as tl

from pmpp.problems import matmul as problem
from pmpp.triton_ops.matmul.tiles import (
    device_function,
    load_tile,
    pdl_wait,
    reveal,
    store_tile,
    widen,
)

RADIX = tl.constexpr(problem.RADIX)


@device_function
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)  # Unlike a maximum, this keeps NaN.
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
        x = x / (1.0 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * (x * x))))
    elif ACTIVATION == "silu":
        x = x / (1.0 + tl.exp(-x))
    return x


@device_function
def finish_tile(
    total, out, bias, residual, out_strides, bias_strides, residual_strides, sizes, matrix, plane,
    row, column, OUT: tl.constexpr, BIAS: tl.constexpr, RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr, STORE_N: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """Applies the epilogue and stores the tile, `STORE_N` columns at a time."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    if COLUMNS > STORE_N:
        halves = tl.split(total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
        for i in tl.static_range(2):
            finish_tile(
                halves[i], out, bias, residual, out_strides, bias_strides, residual_strides, sizes,
                matrix, plane, row, column + i * (COLUMNS // 2), OUT, BIAS, RESIDUAL, ACTIVATION,
                STORE_N, WIDE,
            )  # fmt: skip
    else:
        corner, extent = (row, column), (reveal(sizes[0], WIDE), reveal(sizes[1], WIDE))
        if bias is not None:
            total += widen(load_tile(
                bias, bias_strides, sizes, matrix, 0, corner, extent, ROWS, COLUMNS, BIAS, WIDE
            ))  # fmt: skip
        total = activate(total, ACTIVATION)
        if residual is not None:
            total += widen(load_tile(
                residual, residual_strides, sizes, matrix, 0, corner, extent, ROWS, COLUMNS,
                RESIDUAL, WIDE,
            ))  # fmt: skip
        store_tile(total, out, out_strides, sizes, matrix, plane, corner, extent, OUT, WIDE)


@triton.jit(do_not_specialize_on_alignment=["partials", "out", "bias", "residual"])
def finish_kernel(
    partials, out, bias, residual, partial_strides, out_strides, bias_strides, residual_strides,
    sizes, PARTIALS: tl.constexpr, OUT: tl.constexpr, BIAS: tl.constexpr, RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One level of the tree of chunks: a plane of `out` gets the sum of `RADIX` of `partials`.

    `sizes` is M, N, the planes of `partials` and the batch.
    """
    pdl_wait(DEPENDENT)
    extent = (reveal(sizes[0], WIDE), reveal(sizes[1], WIDE))
    down, across = tl.cdiv(extent[0], ROWS), tl.cdiv(extent[1], COLUMNS)
    planes = reveal(sizes[2], WIDE)
    groups = tl.cdiv(planes, RADIX)
    tile, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    matrix = tile // across // down
    row, column = tile // across % down * ROWS, tile % across * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    end = tl.minimum(planes, (group + 1) * RADIX)
    for split in tl.range(group * RADIX, end, loop_unroll_factor=8):
        total += load_tile(
            partials, partial_strides, sizes, matrix, split, (row, column), extent, ROWS, COLUMNS,
            PARTIALS, WIDE,
        )  # fmt: skip
    finish_tile(
        total, out, bias, residual, out_strides, bias_strides, residual_strides, sizes, matrix,
        group, row, column, OUT, BIAS, RESIDUAL, ACTIVATION, COLUMNS, WIDE,
    )  # fmt: skip
