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
    locate_tile,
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
    acc, out, layout, bias, bias_layout, residual, residual_layout, index, plane, origin, extent,
    ACTIVATION: tl.constexpr, STORE_N: tl.constexpr,
):  # fmt: skip
    """Applies the epilogue and stores the tile, `STORE_N` columns at a time."""
    ROWS: tl.constexpr = acc.shape[0]
    COLS: tl.constexpr = acc.shape[1]
    if COLS > STORE_N:
        halves = tl.split(acc.reshape(ROWS, 2, COLS // 2).permute(0, 2, 1))
        for i in tl.static_range(2):
            epilogue(
                halves[i], out, layout, bias, bias_layout, residual, residual_layout, index, plane,
                (origin[0], origin[1] + i * (COLS // 2)), extent, ACTIVATION, STORE_N,
            )  # fmt: skip
    else:
        if bias is not None:
            acc += to_fp32(load_tile(bias, bias_layout, index, 0, origin, extent, ROWS, COLS))
        acc = activate(acc, ACTIVATION)
        if residual is not None:
            addend = load_tile(residual, residual_layout, index, 0, origin, extent, ROWS, COLS)
            acc += to_fp32(addend)
        store_tile(acc, out, layout, index, plane, origin, extent)


@triton.jit(do_not_specialize_on_alignment=["partials", "out", "bias", "residual"])
def split_k_reduce_kernel(
    partials, out, bias, residual, partials_layout, out_layout, bias_layout, residual_layout, sizes,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, INT64: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One level of the reduction: a plane of `out` gets the sum of `RADIX` planes of `partials`.

    `sizes` is the planes of `partials`, M, N and the batch.
    """
    pdl_wait(PDL)
    planes = decode(sizes[0], INT64)
    out_planes = tl.cdiv(planes, RADIX)
    tile, plane = tl.program_id(0) // out_planes, tl.program_id(0) % out_planes
    index, origin, extent = locate_tile(tile, sizes[1:], ROWS, COLS, INT64)
    acc = tl.zeros((ROWS, COLS), tl.float32)
    end = tl.minimum(planes, (plane + 1) * RADIX)
    for split in tl.range(plane * RADIX, end, loop_unroll_factor=8):
        acc += load_tile(partials, partials_layout, index, split, origin, extent, ROWS, COLS)
    epilogue(
        acc, out, out_layout, bias, bias_layout, residual, residual_layout, index, plane, origin,
        extent, ACTIVATION, COLS,
    )  # fmt: skip
