"""vadd in Triton: one kernel over blocks of rows, which is a tile when an input is transposed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pmpp.problems.card import Card
from pmpp.problems.geometry import VECTOR_BYTES, Axis, ceil_div
from pmpp.problems.vadd import (
    PIECE_ELEMENTS,
    VaddProblem,
    require_float_alpha,
    scalar_bits,
    tile_shape,
)

# How a block of an operand lies in memory.
_STRIDED = tl.constexpr(0)
_ROWS = tl.constexpr(1)  # Contiguous along x.
_COLUMNS = tl.constexpr(2)  # Contiguous along y.
_BROADCAST = tl.constexpr(3)  # The same all along x.
_ON_HOST = tl.constexpr(4)


@triton.jit
def _cast(value, DTYPE: tl.constexpr):
    """As torch casts: to and from 16-bit floats by way of fp32."""
    if value.dtype != DTYPE and (
        (DTYPE.is_fp16() or DTYPE.is_bf16()) or (value.dtype.is_fp16() or value.dtype.is_bf16())
    ):
        value = value.to(tl.float32)
    return value.to(DTYPE)


@triton.jit
def _widen(value):
    """To the dtype that the arithmetic is done in."""
    if value.dtype.is_fp16() or value.dtype.is_bf16():
        value = value.to(tl.float32)
    return value


@triton.jit
def _negate(value):
    # Triton's minus is `0 - value`, which loses the sign of a zero.
    factor = tl.full((), -1, tl.int64).to(_widen(value).dtype)
    return (_widen(value) * factor).to(value.dtype)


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
    if LAYOUT == _ROWS:
        return tl.multiple_of(data + (y * strides[1] + x), (1, ALIGNMENT))
    elif LAYOUT == _COLUMNS:
        return tl.multiple_of(data + (y + x * strides[0]), (ALIGNMENT, 1))
    elif LAYOUT == _BROADCAST:
        return data + y * strides[1]
    else:
        return data + (y * strides[1] + x * strides[0])


@triton.jit
def _load(data, x, y, x_mask, y_mask, strides, host_bits, FORM: tl.constexpr, DTYPE: tl.constexpr):
    if FORM[0] == _ON_HOST:
        return _scalar(host_bits, DTYPE)
    else:
        addresses = _addresses(data, x, y, strides, FORM[0], FORM[1])
        value = tl.load(addresses, y_mask if FORM[0] == _BROADCAST else x_mask & y_mask)
        if FORM[2]:
            value = _negate(value)
        return _widen(_cast(value, DTYPE))


@triton.jit
def _add_block(data, x, y, x_mask, y_mask, strides, bits, FORMS: tl.constexpr, DTYPE: tl.constexpr):
    a = _load(data[1], x, y, x_mask, y_mask, strides[1], bits[1], tl.constexpr(FORMS[1]), DTYPE)
    b = _load(data[2], x, y, x_mask, y_mask, strides[2], bits[1], tl.constexpr(FORMS[2]), DTYPE)
    alpha = _scalar(bits[0], DTYPE)
    if DTYPE.is_floating():
        a, b = tl.broadcast(a, b)
        total = tl.fma(tl.broadcast(alpha, b)[0], b, a)
    elif DTYPE.is_bool():
        total = a | (alpha & b)
    else:
        total = a + alpha * b
    total = _cast(total.to(DTYPE), data[0].dtype.element_ty)
    if FORMS[0][2]:
        total = _negate(total)
    addresses = _addresses(data[0], x, y, strides[0], FORMS[0][0], FORMS[0][1])
    tl.store(addresses, total, x_mask & y_mask)


@triton.jit
def _prefetch(data, first, size, COUNT: tl.constexpr):
    """Asks L2 for a run of elements, a 32-byte sector at a time."""
    STEP: tl.constexpr = 256 // max(data.dtype.element_ty.primitive_bitwidth, 8)
    addresses = data + tl.minimum(first + tl.arange(0, COUNT // STEP) * STEP, size - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )


# What the compiler needs to know of these is in the constants; the rest would only recompile.
_NUMBERS = "alpha_bits host_bits x_grains y_grains lead out_x out_y a_x a_y b_x b_y"


@triton.jit(do_not_specialize=_NUMBERS.split())
def _vadd(
    out,
    a,
    b,
    alpha_bits: tl.int64,
    host_bits: tl.int64,
    x_grains,
    y_grains,
    lead,
    out_x,
    out_y,
    a_x,
    a_y,
    b_x,
    b_y,
    outer,
    FORMS: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    GRAIN: tl.constexpr,
    FLAT: tl.constexpr,
    RAGGED: tl.constexpr,
    OVERLAP: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """x is out's fastest axis, and y another. Their sizes are multiples of `GRAIN`.

    `out_x` to `b_y` are strides, and `outer` has a size and three strides for each further axis.
    `FORMS` has a (layout, alignment, negated) for each operand. `FLAT` means that there is only x.
    `RAGGED` rows start `lead` elements into their first block, or end inside a vector.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    width, height = x_grains * GRAIN[0], y_grains * GRAIN[1]
    if not RAGGED:
        lead = 0

    index = tl.program_id(0)
    if FLAT:
        left, top = index * BLOCK[0] - lead, 0
        height = 1
    else:
        across, down = tl.cdiv(width + lead, BLOCK[0]), tl.cdiv(height, BLOCK[1])
        left, top = index % across * BLOCK[0] - lead, index // across
        if len(outer) > 0:
            top, index = top % down, top // down
        top *= BLOCK[1]
    for axis in tl.static_range(0, len(outer), 4):
        digit, index = index % outer[axis], index // outer[axis]
        out += digit * outer[axis + 1]
        a += digit * outer[axis + 2]
        b += digit * outer[axis + 3]

    if PREFETCH:
        _prefetch(a, left, width, BLOCK[0])
        _prefetch(b, left, width, BLOCK[0])
    if OVERLAP:
        tl.extra.cuda.gdc_wait()

    x = left + tl.arange(0, BLOCK[0])[None, :]
    y = top + tl.arange(0, BLOCK[1])[:, None]
    data, bits = (out, a, b), (alpha_bits, host_bits)
    strides = (out_x, out_y), (a_x, a_y), (b_x, b_y)
    if not RAGGED:
        _add_block(data, x, y, x < width, y < height, strides, bits, FORMS, DTYPE)
    elif (left >= 0) & (left + BLOCK[0] <= width):
        # A mask that may change inside a vector rules out vectors, so only the ends have one.
        _add_block(
            data, x, y, tl.full(x.shape, 1, tl.int1), y < height, strides, bits, FORMS, DTYPE
        )
    else:
        _add_block(data, x, y, (x >= 0) & (x < width), y < height, strides, bits, FORMS, DTYPE)


@dataclass(frozen=True)
class Config:
    """A launch shape. It never changes a result."""

    #: Bytes of the widest operand that a program covers.
    block_bytes: int
    warps: int
    #: With a transposed input: the height of a tile to aim for, in bytes of a column.
    column_bytes: int = 128
    #: With dense inputs: whether to prefetch them while the kernel before this one finishes.
    prefetch: bool = False
    #: Without vectors, a warp's accesses are consecutive elements, which suits misaligned inputs.
    vectors: bool = True


def choose_config(problem: VaddProblem, card: Card) -> Config:
    # Larger blocks keep more loads in flight; smaller ones spread a small problem over the card.
    share = problem.elements * problem.widest // card.multiprocessors
    if down := problem.turning_axis():
        # Without vectors each element needs an address, so the largest tile costs occupancy.
        vector = VECTOR_BYTES // problem.widest
        whole = all(problem.axes[i].size % vector == 0 for i in (0, down)) and all(
            problem.is_aligned(i, 0, vector) or problem.is_aligned(i, down, vector)
            for i in range(3)
        )
        if whole and share > 128 << 10:
            return Config(32768, 16, column_bytes=256)
        return Config(16384 if share > 32 << 10 else 8192, 8)
    out = problem.operands[0]
    lead = out.misalignment // out.dtype.itemsize
    steps = problem.axes[0].strides
    if any(steps[i] and not problem.is_aligned(i, 0, 2, lead) for i in range(3)):
        return Config(2048, 4, vectors=False)
    return Config(4096, 8 if share > 32 << 10 else 4, prefetch=True)


def _form(
    problem: VaddProblem, operand: int, lead: int, vectors: Sequence[int]
) -> tuple[int, int, bool]:
    """Claims no more alignment than `vectors` along x and y, so that operands share a layout."""
    each, step = problem.operands[operand], problem.axes[0].strides[operand]
    down = problem.turning_axis()
    if each.on_host:
        return _ON_HOST.value, 1, False
    along = down if operand and down and problem.is_turned(operand, down) else 0
    layout = _COLUMNS if along else {0: _BROADCAST, 1: _ROWS}.get(step, _STRIDED)
    elements = vectors[1 if along else 0]
    while elements > 1 and not problem.is_aligned(operand, along, elements, 0 if along else lead):
        elements //= 2
    return layout.value, elements * each.dtype.itemsize, each.negated


def _launcher(problem: VaddProblem, card: Card, config: Config) -> Callable[..., None]:
    """A function of the three tensors, alpha's bits and the host operand's."""
    turning = problem.turning_axis()
    down = turning or (1 if len(problem.axes) > 1 else None)
    x, y = problem.axes[0], problem.axes[down] if down else Axis(1, (0, 0, 0))
    outer = problem.outer_axes(down)

    vector, out = VECTOR_BYTES // problem.widest if config.vectors else 1, problem.operands[0]
    elements = config.block_bytes // problem.widest
    aim = config.column_bytes // problem.widest if turning else 1
    block = tile_shape(elements, aim, x.size, y.size)

    # Blocks follow out's alignment where its rows share one, and are long enough to gain by it.
    lead = out.misalignment // out.dtype.itemsize % vector
    ragged = x.size >= 2 * block[0] and problem.is_aligned(0, 0, vector, lead)
    ragged = ragged and bool(lead or x.size % vector)
    lead = lead if ragged else 0
    grain = tuple(vector if n % vector == 0 else 1 for n in (x.size, y.size if turning else 1))
    vectors = (vector, grain[1]) if ragged else grain

    blocks = ceil_div(x.size + lead, block[0]) * ceil_div(y.size, block[1])
    overlap = card.arch >= 90 and not triton.knobs.runtime.interpret
    dense = down is None and x.strides == (1, 1, 1) and not ragged
    launch = _vadd[(blocks * math.prod(axis.size for axis in outer),)]
    arguments = (
        x.size // grain[0],
        y.size // grain[1],
        lead,
        *(axis.strides[operand] for operand in range(3) for axis in (x, y)),
        tuple(number for axis in outer for number in (axis.size, *axis.strides)),
        tl.constexpr(tuple(_form(problem, operand, lead, vectors) for operand in range(3))),
        getattr(tl, str(problem.dtype).removeprefix("torch.").replace("bool", "int1")),
        tl.constexpr(block),
        tl.constexpr(grain),
        down is None,
        ragged,
        overlap,
        overlap and dense and config.prefetch,
    )
    return lambda *varying: launch(*varying, *arguments, num_warps=config.warps, launch_pdl=overlap)


def _moved(tensors: Sequence[torch.Tensor], starts: Sequence[int]) -> list[torch.Tensor]:
    return [
        tensor.as_strided((), (), tensor.storage_offset() + start)
        for tensor, start in zip(tensors, starts, strict=True)
    ]


def prepare(
    problem: VaddProblem, card: Card, config: Config | None = None, limit: int = PIECE_ELEMENTS
) -> Callable[..., None]:
    """One launch for each piece of `limit` elements. `config` forces their launch shape."""
    pieces = [
        (
            starts if any(starts) else None,
            _launcher(part, card, config or choose_config(part, card)),
        )
        for starts, part in problem.pieces(limit)
    ]
    dtype = problem.dtype
    fixed_alpha = None if problem.alpha is None else scalar_bits(problem.alpha, dtype)
    on_host = next((i for i, each in enumerate(problem.operands) if each.on_host), None)

    def launch(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> None:
        tensors, alpha_bits, host_bits = [out, a, b], fixed_alpha, 0
        if alpha_bits is None:
            require_float_alpha(alpha, dtype)
            alpha_bits = scalar_bits(alpha, dtype)
        if on_host:
            host_bits = scalar_bits(tensors[on_host].item(), dtype)
            tensors[on_host] = out  # Never read, but it has to be an address on the GPU.
        for starts, run in pieces:
            run(*(_moved(tensors, starts) if starts else tensors), alpha_bits, host_bits)

    return launch
