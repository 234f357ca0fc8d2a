"""The host side of `tiles.py`: how a kernel can access a tensor, and the arguments for that."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, round_up
from pmpp.problems.alignment import is_whole_vectors, packed_pitch, rows_start_aligned
from pmpp.problems.matmul import Matrices
from pmpp.triton_ops.hints import HINTS
from pmpp.triton_ops.matmul import tiles
from pmpp.triton_ops.tma import may_use_tma

#: Leaves room below 2^31 for a tile, or a split of K, that hangs over the edge.
INT32_LIMIT = 2**31 - 2**24


@dataclass(frozen=True)
class Operand:
    """A batch of matrices with their sizes."""

    layout: Matrices
    rows: int
    columns: int
    batch: tuple[int, ...]
    #: Whether the fast axis runs down a column.
    transposed: bool
    planes: int = 1
    plane_stride: int = 0
    #: What a scratch copy is made from. Scratch may be accessed up to the next whole vector.
    source: "Operand | None" = None
    #: The rows and columns of a tile, if TMA moves it.
    tma_tile: tuple[int, int] | None = None
    #: One of `HINTS`, for accesses through pointers.
    hint: str = ""
    #: Whether a load gives a single row, which stands for all rows.
    one_row: bool = False

    @staticmethod
    def of(layout: Matrices, rows: int, columns: int, batch: tuple[int, ...]) -> "Operand":
        down, across = layout.row_stride, layout.column_stride
        transposed = down > 0 and (across == 0 or down < across)
        return Operand(layout, rows, columns, batch, transposed)

    def scratch(self, dtype: torch.dtype, planes: int, transposed: bool) -> "Operand":
        """Dense, aligned matrices of the same size. What is broadcast over the batch stays so."""
        height, width = (self.columns, self.rows) if transposed else (self.rows, self.columns)
        pitch = packed_pitch(width * dtype.itemsize) // dtype.itemsize
        step, batch_strides = planes * height * pitch, []
        for size, stride in zip(self.batch, self.layout.batch_strides, strict=True):
            batch_strides.append(step if stride else 0)
            step *= size if stride else 1
        down, across = (1, pitch) if transposed else (pitch, 1)
        layout = Matrices(dtype, down, across, tuple(batch_strides), misalignment=0)
        plane_stride = height * pitch if planes > 1 else 0
        sizes, source = (self.rows, self.columns, self.batch), self.source or self
        return Operand(layout, *sizes, transposed, planes, plane_stride, source)

    def _slow_first(self, down: int, across: int) -> tuple[int, int]:
        return (across, down) if self.transposed else (down, across)

    @property
    def _shape(self) -> tuple[int, int]:
        return self._slow_first(self.rows, self.columns)

    @property
    def _strides(self) -> tuple[int, int]:
        return self._slow_first(self.layout.row_stride, self.layout.column_stride)

    @property
    def _outer_strides(self) -> tuple[int, ...]:
        return (self.plane_stride, *self.layout.batch_strides)

    @property
    def _last_matrix(self) -> int:
        sizes = (self.planes, *self.batch)
        return sum((n - 1) * step for n, step in zip(sizes, self._outer_strides, strict=True))

    @property
    def _vector(self) -> int:
        return VECTOR_BYTES // self.layout.dtype.itemsize

    @property
    def elements(self) -> int:
        """A bound on the elements from the first to the last; exact for scratch."""
        (height, width), (slow, fast) = self._shape, self._strides
        return self._last_matrix + (height * slow if self.source else height * slow + width * fast)

    @property
    def needs_int64(self) -> bool:
        return max(self.elements, self.rows, self.columns) >= INT32_LIMIT

    @property
    def _is_aligned(self) -> bool:
        slow, fast = self._strides
        strides = (step * self.layout.dtype.itemsize for step in (slow, *self._outer_strides))
        return fast == 1 and rows_start_aligned(self.layout.misalignment, *strides)

    @property
    def has_vectors(self) -> bool:
        row_bytes = self._shape[1] * self.layout.dtype.itemsize
        return self._is_aligned and (self.source is not None or is_whole_vectors(row_bytes))

    def fits_tma(self, card: Card) -> bool:
        """Whether TMA can load it. A store writes whole vectors, so it also needs `has_vectors`."""
        (height, width), (slow, _) = self._shape, self._strides
        layers = self._last_matrix // (gcd(*self._outer_strides) or 1)
        in_range = min(height, width) > 0 and max(height, width, layers) < INT32_LIMIT
        if not (self._is_aligned and in_range and (slow >= width or height == 1)):
            return False
        return may_use_tma(card, *self._descriptor(), self.layout.dtype.itemsize)

    def kernel_layout(self, int64: bool) -> tuple[object, ...]:
        """The flags and strides that `tiles.py` reads."""
        flags = tiles.TRANSPOSED.value * self.transposed | tiles.ONE_ROW.value * self.one_row
        flags |= tiles.WIDE.value * int64
        unit = (gcd(*self._outer_strides) or 1) if self.tma_tile else 1
        if self.tma_tile:
            flags |= tiles.TMA.value
        else:
            flags |= tiles.VECTORS.value * self.has_vectors
            flags |= tiles.CONTIGUOUS.value * (self._strides[1] == 1)
            flags |= tiles.HINT_UNIT.value * HINTS.index(self.hint)
        outer = (stride // unit for stride in self._outer_strides)
        return tl.constexpr(flags), *tiles.encode(*self._strides, *outer)

    def base(self) -> Callable[[torch.Tensor], object]:
        """The function from a tensor to a kernel's argument: the tensor, or its TMA descriptor."""
        if not self.tma_tile:
            return lambda tensor: tensor
        shape, strides = self._descriptor()
        block = [*[1] * (len(shape) - 2), *self._slow_first(*self.tma_tile)]
        return lambda tensor: TensorDescriptor(tensor, shape, strides, block)

    def _descriptor(self) -> tuple[list[int], list[int]]:
        """The shape and strides that TMA is given."""
        shape = list(self._shape)
        strides = [self._strides[0] or round_up(shape[1], self._vector), 1]
        # One axis with the common divisor as its stride reaches every matrix of any batch.
        if unit := gcd(*self._outer_strides):
            return [self._last_matrix // unit + 1, *shape], [unit, *strides]
        return shape, strides
