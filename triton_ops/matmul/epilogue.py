"""The epilogue, `activation(acc + bias) + residual`, and the split-K reduction kernel.

Kernels that use this are compiled without FMA contraction, which could differ between tiles.
"""

import triton
import triton.language as tl

from pmpp.problems import matmul as problem
from pmpp.triton_ops.matmul.tiles import (
    decode,
    device_function,
    load_tile,
    pdl_wait,
    store_tile,
    to_fp32,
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
def epilogue(
    acc, out, bias, residual, out_strides, bias_strides, residual_strides, sizes, matrix, plane,
    row, column, OUT: tl.constexpr, BIAS: tl.constexpr, RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr, STORE_N: tl.constexpr, INT64: tl.constexpr,
):  # fmt: skip
    """Applies the epilogue and stores the tile, `STORE_N` columns at a time."""
    ROWS: tl.constexpr = acc.shape[0]
    COLUMNS: tl.constexpr = acc.shape[1]
    if COLUMNS > STORE_N:
        halves = tl.split(acc.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
        for i in tl.static_range(2):
            epilogue(
                halves[i], out, bias, residual, out_strides, bias_strides, residual_strides, sizes,
                matrix, plane, row, column + i * (COLUMNS // 2), OUT, BIAS, RESIDUAL, ACTIVATION,
                STORE_N, INT64,
            )  # fmt: skip
    else:
        origin, extent = (row, column), (decode(sizes[0], INT64), decode(sizes[1], INT64))
        if bias is not None:
            acc += to_fp32(load_tile(
                bias, bias_strides, sizes, matrix, 0, origin, extent, ROWS, COLUMNS, BIAS, INT64
            ))  # fmt: skip
        acc = activate(acc, ACTIVATION)
        if residual is not None:
            acc += to_fp32(load_tile(
                residual, residual_strides, sizes, matrix, 0, origin, extent, ROWS, COLUMNS,
                RESIDUAL, INT64,
            ))  # fmt: skip
        store_tile(acc, out, out_strides, sizes, matrix, plane, origin, extent, OUT, INT64)


@triton.jit(do_not_specialize_on_alignment=["partials", "out", "bias", "residual"])
def split_k_reduce_kernel(
    partials, out, bias, residual, partial_strides, out_strides, bias_strides, residual_strides,
    sizes, PARTIALS: tl.constexpr, OUT: tl.constexpr, BIAS: tl.constexpr, RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INT64: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One level of the reduction: a plane of `out` gets the sum of `RADIX` planes of `partials`.

    `sizes` is M, N, the planes of `partials` and the batch.
    """
    pdl_wait(PDL)
    extent = (decode(sizes[0], INT64), decode(sizes[1], INT64))
    tiles_m, tiles_n = tl.cdiv(extent[0], ROWS), tl.cdiv(extent[1], COLUMNS)
    planes = decode(sizes[2], INT64)
    groups = tl.cdiv(planes, RADIX)
    tile, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    matrix = tile // tiles_n // tiles_m
    row, column = tile // tiles_n % tiles_m * ROWS, tile % tiles_n * COLUMNS
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    end = tl.minimum(planes, (group + 1) * RADIX)
    for split in tl.range(group * RADIX, end, loop_unroll_factor=8):
        acc += load_tile(
            partials, partial_strides, sizes, matrix, split, (row, column), extent, ROWS, COLUMNS,
            PARTIALS, INT64,
        )  # fmt: skip
    epilogue(
        acc, out, bias, residual, out_strides, bias_strides, residual_strides, sizes, matrix,
        group, row, column, OUT, BIAS, RESIDUAL, ACTIVATION, COLUMNS, INT64,
    )  # fmt: skip
