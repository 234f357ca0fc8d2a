"""A vadd call as sizes and strides, with its axes sorted and merged."""

import ctypes
import functools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from pmpp.core.geometry import VECTOR_BYTES, Axis, broadcast_strides, collapse, misalignment

DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)

#: The elements that one launch may span, so that kernels index in 32 bits with room for padding.
MAX_LAUNCH_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    #: Bytes from the last 16-byte boundary to the first element.
    misalignment: int = 0
    #: Whether the values are the negatives of what memory holds.
    negated: bool = False
    #: Whether it is a 0-dim CPU tensor beside GPU ones, whose value is passed at launch.
    on_host: bool = False


@dataclass(frozen=True)
class VaddProblem:
    """`out = a + alpha * b`. Operands, and the strides of each axis, are in the order out, a, b."""

    #: At least one, and `out`'s fastest first. A run along the first is called a row.
    axes: tuple[Axis, ...]
    operands: tuple[Operand, ...]
    #: The promoted dtype: operands on the GPU are cast to it, and the sum is rounded to it.
    dtype: torch.dtype
    #: None for a float, which is passed at launch.
    alpha: int | None
    #: Whether an fp64 value is cast to a 16-bit float in one rounding, and not by way of fp32.
    rounds_once: bool

    @property
    def elements(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def max_itemsize(self) -> int:
        """Bytes in the widest element that the GPU loads, stores or rounds to."""
        sizes = (each.dtype.itemsize for each in self.operands if not each.on_host)
        return max(self.dtype.itemsize, *sizes)

    def outer_axes(self, second: int | None = None) -> tuple[Axis, ...]:
        """The axes other than the row's and `second`."""
        return tuple(axis for index, axis in enumerate(self.axes) if index not in (0, second))

    def is_transposed(self, operand: int, along: int) -> bool:
        """Whether an input is contiguous along the axis `along`, and strided along `out`'s rows."""
        return self.axes[0].strides[operand] > 1 and self.axes[along].strides[operand] == 1

    def transposed_axis(self) -> int | None:
        """The contiguous axis of a transposed input, if there is one."""
        axes = range(1, len(self.axes))
        return next((i for i in axes if self.is_transposed(1, i) or self.is_transposed(2, i)), None)

    def is_aligned(self, operand: int, along: int, elements: int) -> bool:
        """Whether each run along an axis is dense, and starts on a multiple of `elements`."""
        each = self.operands[operand]
        others = (axis for index, axis in enumerate(self.axes) if index != along)
        return (
            self.axes[along].strides[operand] == 1
            and each.misalignment // each.dtype.itemsize % elements == 0
            and all(axis.strides[operand] % elements == 0 for axis in others)
        )

    def split_for_32bit_indexing(
        self, limit: int = MAX_LAUNCH_ELEMENTS, starts: tuple[int, ...] = (0, 0, 0)
    ) -> Iterator[tuple[tuple[int, ...], "VaddProblem"]]:
        """Parts that hold and span at most `limit` elements, each with its operands' offsets."""
        spans = [(axis.size - 1) * max(axis.strides) for axis in self.axes]
        if sum(spans) < limit and self.elements <= limit:
            yield starts, self
            return
        index = spans.index(max(spans))
        size, strides = self.axes[index]
        cut = 1 << (size - 1).bit_length() - 1  # A power of two keeps both parts aligned alike.
        for first, count in (0, cut), (cut, size - cut):
            axes = (*self.axes[:index], Axis(count, strides), *self.axes[index + 1 :])
            moves = [first * stride for stride in strides]
            operands = tuple(
                replace(
                    each,
                    misalignment=(each.misalignment + move * each.dtype.itemsize) % VECTOR_BYTES,
                )
                for each, move in zip(self.operands, moves, strict=True)
            )
            part = replace(self, axes=_without_unit_axes(axes), operands=operands)
            yield from part.split_for_32bit_indexing(
                limit, tuple(map(sum, zip(starts, moves, strict=True)))
            )


def _without_unit_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.size > 1) or (Axis(1, (1, 0, 0)),)


def scalar_bits(value: float, dtype: torch.dtype) -> int:
    """A scalar as a sum in `dtype` uses it, in the low bits of an int64: fp32 for 16-bit floats."""
    if dtype == torch.bool:
        return int(value != 0)
    if not dtype.is_floating_point:
        return ctypes.c_int64(int(value)).value
    if dtype == torch.float64:
        return struct.unpack("q", struct.pack("d", value))[0]
    if isinstance(value, int) and abs(value) >> 53 and value & 0x7FF:
        # Made exact in a double, with a sticky bit, so that it is rounded only once.
        value = value & ~0x7FF | 0x800
    return struct.unpack("i", bytes(ctypes.c_float(value)))[0]


def describe(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> VaddProblem:
    if out.dtype not in DTYPES:
        raise TypeError(f"pmpp.vadd: out has dtype {out.dtype}; supported: {DTYPES}")
    operands = []
    for name, tensor in ("out", out), ("a", a), ("b", b):
        if tensor.is_neg() and tensor.dtype == torch.bool:
            raise TypeError(f"pmpp.vadd: {name} is a negated view of a bool tensor")
        on_host = tensor.device.type != out.device.type
        offset = 0 if on_host else misalignment(tensor)
        operands.append(Operand(tensor.dtype, offset, tensor.is_neg(), on_host))
    axes = collapse(out.shape, *(broadcast_strides(each, out.shape) for each in (out, a, b)))
    fixed_alpha = None if isinstance(alpha, float) else int(alpha)
    dtype = torch.result_type(a, b)
    casts = (a.dtype, dtype), (b.dtype, dtype), (dtype, out.dtype)
    narrows = any(source == torch.float64 and target.itemsize == 2 for source, target in casts)
    rounds_once = narrows and torch_rounds_once()
    return VaddProblem(_without_unit_axes(axes), tuple(operands), dtype, fixed_alpha, rounds_once)


@functools.cache
def torch_rounds_once() -> bool:
    """How this torch casts fp64 to 16 bits: 2.11 rounds to fp32 first, and 2.16 does not."""
    just_past_a_tie = torch.tensor(1 + 2**-8 + 2**-40, dtype=torch.float64, device="cpu")
    return just_past_a_tie.bfloat16().item() > 1
