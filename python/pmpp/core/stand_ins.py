"""What a Triton launch gets in place of its tensors and floats while it is being recorded.

A plan serves every call with its signature, so a launch may only pass these on to its kernels. Any
other use raises `Unrecordable`, and Python then makes that launch.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from pmpp.core.geometry import round_up
from pmpp.core.plan import Buffer

#: The alignment of torch's allocator, which a launch from Python would get.
_SCRATCH_ALIGNMENT = 512


class Unrecordable(Exception):
    """A launch does something that a plan cannot repeat. The message is a clause that says what."""


class _Opaque:
    def _refuse(*arguments: object) -> NoReturn:
        raise Unrecordable("the launch computes with a tensor or a float option on the host")

    __torch_function__: Any = classmethod(_refuse)
    __bool__ = __float__ = __int__ = __abs__ = __neg__ = __getitem__ = __iter__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable(f"the launch uses `{name}` of a tensor or a float option")


class Scratch:
    """Hands out parts of the one allocation that a plan's launches share."""

    bytes = 0

    def reserve(self, size: int) -> Buffer:
        start = round_up(self.bytes, _SCRATCH_ALIGNMENT)
        self.bytes = start + size
        return Buffer("scratch", start)


class Pointer(_Opaque):
    """A tensor, of which a launch knows the dtype and the alignment."""

    def __init__(self, buffer: Buffer, dtype: torch.dtype, misalignment: int, scratch: Scratch):
        self.buffer, self.dtype = buffer, dtype
        self._misalignment, self._scratch = misalignment, scratch

    def data_ptr(self) -> int:
        """Only its remainder by 16 is the real address's. Triton specialises kernels on that."""
        return self._misalignment + self.buffer.offset

    def new_empty(self, size: int | Sequence[int], dtype: torch.dtype | None = None) -> "Pointer":
        dtype, elements = dtype or self.dtype, size if isinstance(size, int) else math.prod(size)
        return Pointer(self._scratch.reserve(elements * dtype.itemsize), dtype, 0, self._scratch)

    def storage_offset(self) -> int:
        return self.buffer.offset // self.dtype.itemsize

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> "Pointer":
        buffer = Buffer(self.buffer.name, offset * self.dtype.itemsize)
        return Pointer(buffer, self.dtype, self._misalignment, self._scratch)


class FloatOption(_Opaque):
    """A float option, whose value the C++ launcher fills in at each call."""

    def __init__(self, index: int, bits_of: torch.dtype | None = None) -> None:
        #: Its place among the op's `float` and `Scalar` options.
        self.index = index
        self.bits_of = bits_of

    def bits(self, dtype: torch.dtype) -> "FloatOption":
        """For an int64 parameter that takes the value's bits: fp64's for fp64, else fp32's."""
        return FloatOption(self.index, dtype)
