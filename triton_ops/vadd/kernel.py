"""vadd's one kernel, over blocks of rows. A block is a tile when an input is transposed."""

import triton
import triton.language as tl

from pmpp.triton_ops.hints import modifier, policy

# How a block of an operand lies in memory.
STRIDED = tl.constexpr(0)
ROWS = tl.constexpr(1)  # Contiguous along x.
COLUMNS = tl.constexpr(2)  # Contiguous along y.
BROADCAST = tl.constexpr(3)  # The same all along x.
ON_HOST = tl.constexpr(4)


@triton.jit
def _round_to_odd(value):
    """fp64 to an fp32 that then rounds to 16 bits as `value` would: truncated, odd if inexact."""
    nearest = value.to(tl.float32)
    size, exact = tl.abs(nearest.to(tl.float64)), tl.abs(value)
    above, below = (size > exact).to(tl.int32), (size < exact).to(tl.int32)
    bits = (nearest.to(tl.int32, bitcast=True) - above) | above | below
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _cast(value, DTYPE: tl.constexpr, ROUNDS_ONCE: tl.constexpr):
    """As torch casts: to and from 16-bit floats by way of fp32."""
    if ROUNDS_ONCE and (value.dtype.is_fp64() and not DTYPE.is_fp64()):
        value = _round_to_odd(value)
    if value.dtype != DTYPE and (
        (DTYPE.is_fp16() or DTYPE.is_bf16()) or (value.dtype.is_fp16() or value.dtype.is_bf16())
    ):
        # Without the sum, Triton joins an integer's two casts into one, which rounds only once.
        value = value.to(tl.float32) + 0.0 if value.dtype.is_int() else value.to(tl.float32)
    return value.to(DTYPE)


@triton.jit
def _to_math_dtype(value):
    """To the dtype that the arithmetic is done in."""
    if value.dtype.is_fp16() or value.dtype.is_bf16():
        value = value.to(tl.float32)
    return value


@triton.jit
def _negate(value):
    # Triton's minus is `0 - value`, which loses the sign of a zero.
    factor = tl.full((), -1, tl.int64).to(_to_math_dtype(value).dtype)
    return (_to_math_dtype(value) * factor).to(value.dtype)


@triton.jit
def _scalar(bits, DTYPE: tl.constexpr):
    """The inverse of `scalar_bits`."""
    if DTYPE.is_fp64():
        return bits.to(tl.int64).to(tl.float64, bitcast=True)
    elif DTYPE.is_floating():
        return bits.to(tl.int32).to(tl.float32, bitcast=True)
    else:
        return bits.to(DTYPE)


@triton.jit
def _addresses(data, x, y, strides, LAYOUT: tl.constexpr, ALIGNMENT: tl.constexpr):
    # Triton infers alignment only from multiples of 16 elements, so it is told.
    if LAYOUT == ROWS:
        return tl.multiple_of(data + (y * strides[1] + x), (1, ALIGNMENT))
    elif LAYOUT == COLUMNS:
        return tl.multiple_of(data + (y + x * strides[0]), (ALIGNMENT, 1))
    elif LAYOUT == BROADCAST:
        return data + y * strides[1]
    else:
        return data + (y * strides[1] + x * strides[0])


@triton.jit
def _load(data, x, y, masks, strides, host_bits, ACCESS: tl.constexpr, DTYPE: tl.constexpr):
    if ACCESS[0] == ON_HOST:
        return _scalar(host_bits, DTYPE)
    else:
        addresses = _addresses(data, x, y, strides, ACCESS[0], ACCESS[1])
        mask = masks[1] if ACCESS[0] == BROADCAST else masks[0] & masks[1]
        value = tl.load(
            addresses, mask, cache_modifier=modifier(ACCESS[3]), eviction_policy=policy(ACCESS[3])
        )
        if ACCESS[2]:
            value = _negate(value)
        return _to_math_dtype(_cast(value, DTYPE, ACCESS[4]))


@triton.jit
def _offsets(index, axes):
    """Of out, a and b. `axes` has a size and three strides for each axis, the fastest first."""
    out, a, b = 0, 0, 0
    for axis in tl.static_range(0, len(axes), 4):
        digit = index
        if axis + 4 < len(axes):
            # Unsigned division takes fewer instructions.
            index = (index.to(tl.uint32) // tl.cast(axes[axis], tl.uint32)).to(tl.int32)
            digit -= index * axes[axis]
        out += digit * axes[axis + 1]
        a += digit * axes[axis + 2]
        b += digit * axes[axis + 3]
    return out, a, b


@triton.jit
def _prefetch(data, first, size, COUNT: tl.constexpr):
    """Asks L2 for a run of elements, a 32-byte sector at a time."""
    STEP: tl.constexpr = 256 // max(data.dtype.element_ty.primitive_bitwidth, 8)
    addresses = data + tl.minimum(first + tl.arange(0, COUNT // STEP) * STEP, size - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )


# Specialising on these would only recompile: the constants tell the compiler what it needs.
_NUMBERS = "alpha_bits host_bits x_vectors y_vectors out_x out_y a_x a_y b_x b_y"


@triton.jit(do_not_specialize=_NUMBERS.split())
def vadd_kernel(
    out,
    a,
    b,
    alpha_bits: tl.int64,
    host_bits: tl.int64,
    x_vectors,
    y_vectors,
    out_x,
    out_y,
    a_x,
    a_y,
    b_x,
    b_y,
    outer,
    ACCESSES: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    FLAT: tl.constexpr,
    TINY_PLANES: tl.constexpr,
    PDL: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """x is out's fastest axis, and y another. Their sizes are multiples of `VECTOR`.

    `out_x` to `b_y` are strides, and `outer` has a size and three strides for each further axis.
    `ACCESSES` has a (layout, alignment, negated, hint, rounds once) for each operand. `FLAT` means
    that there is only x. With `TINY_PLANES`, x is one block wide and y counts through all of
    `outer`, so that a block holds many planes.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    width, height = x_vectors * VECTOR[0], y_vectors * VECTOR[1]

    index = tl.program_id(0)
    if FLAT:
        left, top = index * BLOCK[0], 0
        height = 1
    elif TINY_PLANES:
        left, top = 0, index * BLOCK[1]
        # If Triton knew these to be consecutive, a thread would take neighbours, and not coalesce.
        index = tl.max_contiguous(top + tl.arange(0, BLOCK[1])[:, None], (1, 1))
        out_y, a_y, b_y = 0, 0, 0
    else:
        blocks_x, blocks_y = tl.cdiv(width, BLOCK[0]), tl.cdiv(height, BLOCK[1])
        left, top = index % blocks_x * BLOCK[0], index // blocks_x
        if len(outer) > 0:
            top, index = top % blocks_y, top // blocks_y
        top *= BLOCK[1]
    if len(outer) > 0:
        out_offset, a_offset, b_offset = _offsets(index, outer)
        out, a, b = out + out_offset, a + a_offset, b + b_offset

    if PREFETCH:
        _prefetch(a, left, width, BLOCK[0])
        _prefetch(b, left, width, BLOCK[0])
    if PDL:
        tl.extra.cuda.gdc_wait()

    x = left + tl.arange(0, BLOCK[0])[None, :]
    y = top + tl.arange(0, BLOCK[1])[:, None]
    masks = x < width, y < height
    a = _load(a, x, y, masks, (a_x, a_y), host_bits, tl.constexpr(ACCESSES[1]), DTYPE)
    b = _load(b, x, y, masks, (b_x, b_y), host_bits, tl.constexpr(ACCESSES[2]), DTYPE)
    alpha = _scalar(alpha_bits, DTYPE)
    if DTYPE.is_floating():
        a, b = tl.broadcast(a, b)
        total = tl.fma(tl.broadcast(alpha, b)[0], b, a)
    elif DTYPE.is_bool():
        total = a | (alpha & b)
    else:
        total = a + alpha * b
    total = _cast(total.to(DTYPE), out.dtype.element_ty, ACCESSES[0][4])
    if ACCESSES[0][2]:
        total = _negate(total)
    out = _addresses(out, x, y, (out_x, out_y), ACCESSES[0][0], ACCESSES[0][1])
    HINT: tl.constexpr = ACCESSES[0][3]
    mask = masks[0] & masks[1]
    tl.store(out, total, mask, cache_modifier=modifier(HINT), eviction_policy=policy(HINT))
