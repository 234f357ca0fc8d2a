"""A matmul problem as the CUDA kernels take it: byte strides and two batch dimensions."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up, size_class
from pmpp.core.plan import Buffer, Settings
from pmpp.problems.alignment import is_whole_vectors
from pmpp.problems.matmul import MatmulProblem, Matrices, batch_class

#: The activations that round as torch's separate ops do.
STEPWISE = ("_identity", "_relu", "_gelu", "_gelu_tanh", "_silu")
#: In the order of `Activation` in activation.cuh.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", *STEPWISE)
#: Kernels count rows, columns and tiles in 31 bits, with room to step past the end.
MAX_EXTENT = 1 << 30
MAX_K = (1 << 31) - (1 << 16)
#: A k_block is the unit in which kernels load K: 128 bytes of a row, or 64 terms of 16 bits.
K_BLOCK_BYTES, K_BLOCK = 128, 64
#: The reduce kernel loads this many split-K partials as one vector, so their rows are padded to it.
PARTIALS_VECTOR = 4
_FORMATS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "bf16x3"}


class View(NamedTuple):
    """Matrices in a buffer. Strides are in bytes, and 0 where broadcast or of size one."""

    buffer: Buffer
    itemsize: int
    row: int
    column: int
    #: The strides of the two batch dimensions.
    inner: int = 0
    outer: int = 0
    misalignment: int = 0
    #: For fp32 that has been split into bf16x3, the stride from one component to the next.
    component: int = 0
    #: For a skewed matrix (skew.py), the bytes between the boundaries that TMA starts on.
    boundary: int = 0

    def transposed(self) -> "View":
        return View(self.buffer, self.itemsize, self.column, self.row, *self[4:])

    def moved(self, offset: int) -> "View":
        return self._replace(
            buffer=Buffer(self.buffer.name, self.buffer.offset + offset),
            misalignment=(self.misalignment + offset) % VECTOR_BYTES,
        )

    def stored(self, batch: tuple[int, int]) -> tuple[int, int]:
        """`batch`, with 1 for a dimension along which the view is broadcast."""
        return batch[0] if self.inner else 1, batch[1] if self.outer else 1

    def has_aligned_rows(self, columns: int, alignment: int = VECTOR_BYTES) -> bool:
        """Whether every row is contiguous and starts on a multiple of `alignment` bytes."""
        starts = math.gcd(self.misalignment, self.row, self.inner, self.outer)
        return (columns == 1 or self.column == self.itemsize) and starts % alignment == 0

    def has_whole_vectors(self, columns: int) -> bool:
        """Whether every row both starts and ends on a 16-byte boundary."""
        return is_whole_vectors(columns * self.itemsize) and self.has_aligned_rows(columns)

    def is_paired(self, columns: int) -> bool:
        """Whether every even column and the next can be moved as one."""
        return columns % 2 == 0 and self.has_aligned_rows(columns, 2 * self.itemsize)

    def tensor_ref(self, columns: int) -> tuple[int, ...]:
        """The fields of a `TensorRef` in tensor_ref.cuh."""
        return self.row, self.column, self.inner, self.outer, self.itemsize, self.is_paired(columns)

    def representative(self) -> "View":
        """The view with only what a choice of tiling reads: contiguity, alignment, broadcasting."""
        size, aligned = self.itemsize, 4 * VECTOR_BYTES
        strides = [
            stride if stride in (0, size) else aligned + size if stride % VECTOR_BYTES else aligned
            for stride in (self.row, self.column, self.inner, self.outer, self.component)
        ]
        row, column, inner, outer, component = strides
        buffer, shift = Buffer(self.buffer.name), size if self.misalignment else 0
        return View(buffer, size, row, column, inner, outer, shift, component, self.boundary)


class Product(NamedTuple):
    """What one launch computes. Both operands have K along their columns: `b` is N×K."""

    m: int
    n: int
    k: int
    #: The sizes of the inner and the outer batch dimension.
    batch: tuple[int, int]
    dtype: torch.dtype
    a: View
    b: View
    out: View
    #: The problem's chunk of K. It does not follow `n` when the product is transposed or cut.
    chunk: int
    batch_invariant: bool = True
    tf32: bool = False
    bias: View | None = None
    residual: View | None = None
    activation: str | None = None
    #: Whether the activation's input is written too, for backward. Only Hopper's kernels and the
    #: grouped one can do that.
    stores_aux: bool = False
    #: For a gated product, the weights whose product multiplies the activated one.
    up: View | None = None
    #: For a grouped product, the bytes between offsets. The inner batch index then counts groups.
    offsets_stride: int | None = None
    #: Above 1, the inner batch index counts the row classes of one skewed matrix (skew.py).
    row_classes: int = 1
    #: The products of one `a` that this one stands for, side by side. Its N is the sum of theirs.
    joined: tuple["Product", ...] = ()

    @property
    def batch_size(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def groups(self) -> int:
        """0 for a dense product."""
        return 0 if self.offsets_stride is None else self.batch[0]

    @property
    def format(self) -> str:
        """The operand format in format.cuh, as the names of variants spell it."""
        return "tf32" if self.tf32 else _FORMATS[self.dtype]

    @property
    def operand_bytes(self) -> int:
        """The size of both operands. One that is broadcast over the batch counts once."""
        a, b = math.prod(self.a.stored(self.batch)), math.prod(self.b.stored(self.batch))
        return (a * self.m + b * self.n) * self.k * self.dtype.itemsize

    @property
    def partials_bytes(self) -> int:
        """The size of the fp32 partials of one split-K slice."""
        return 4 * self.batch_size * self.m * round_up(self.n, PARTIALS_VECTOR)

    @property
    def margin(self) -> int:
        """The most columns by which the tiles of a skewed `out` begin early."""
        return max(self.out.boundary // self.out.itemsize - 1, 0)

    def grid(self, tile: tuple[int, int]) -> tuple[int, int]:
        """The tiles along M and N of one matrix, as `TileScheduler` counts them."""
        return ceil_div(self.m, tile[0]), ceil_div(self.n + self.margin, tile[1])

    def tiles(self, tile: tuple[int, int]) -> int:
        return math.prod(self.grid(tile)) * self.batch_size

    def transposed(self) -> "Product":
        """The same results into the same memory, with the operands' roles swapped."""
        return self._replace(
            m=self.n,
            n=self.m,
            a=self.b,
            b=self.a,
            out=self.out.transposed(),
            bias=self.bias and self.bias.transposed(),
            residual=self.residual and self.residual.transposed(),
        )

    def tall(self) -> "Product":
        """This product or its transpose, whichever has M ≥ N."""
        return self.transposed() if self.m < self.n else self

    def representative(self) -> "Product":
        """The product that stands for this one's size class, for which a tiling is chosen."""
        m, n = size_class(self.m), self._rounded(self.n)
        if self.groups:  # Each of a few rows may bring a weight of its own.
            m = batch_class(self.m)
        if self.format == "bf16x3":  # Each row costs a split, so up to four are not rounded.
            m, n = self.m if self.m <= 4 else m, self.n if self.n <= 4 else n
        return self._replace(
            m=m,
            n=n,
            k=self._rounded(self.k),
            batch=(batch_class(self.batch[0]), batch_class(self.batch[1])),
            a=self.a.representative(),
            b=self.b.representative(),
            out=self.out.representative(),
            bias=self.bias and self.bias.representative(),
            residual=self.residual and self.residual.representative(),
            up=self.up and self.up.representative(),
            joined=tuple(each.representative() for each in self.joined),
        )

    def _rounded(self, size: int) -> int:
        """A size that is no multiple of 8, or of 64, stays so, and one chunk stays one."""
        top = min(size_class(size), self.chunk) if size <= self.chunk else size_class(size)
        if size > 1 and size % 8:
            return top - 1
        return top - 8 if size % 64 and not top % 64 else top

    def epilogue_buffers(self) -> list[Buffer]:
        """Out, bias and residual. The kernel ignores the address of one that is absent."""
        return [(view or self.out).buffer for view in (self.out, self.bias, self.residual)]

    def epilogue_settings(self) -> Settings:
        """What `Epilogue` reads."""
        views = {"out": self.out, "bias": self.bias, "residual": self.residual}
        return {
            "m": self.m,
            "n": self.n,
            "activation": ACTIVATIONS.index(self.activation),
            **{name: view.tensor_ref(self.n) if view else (0,) * 6 for name, view in views.items()},
        }

    def settings(self, tile: tuple[int, int], raster_group: int = 1) -> Settings:
        """What `TileScheduler` and `Epilogue` read."""
        return {
            **self.epilogue_settings(),
            "batch": self.batch,
            "tile": tile,
            "classes": self.row_classes,
            "margin": self.margin,
            "raster_group": min(raster_group, ceil_div(self.m, tile[0])),
        }


def products(problem: MatmulProblem) -> Iterator[Product]:
    """One product, or several for three or more batch dimensions or for huge sizes."""
    if problem.k > MAX_K:
        raise ValueError(
            f"pmpp.matmul: the CUDA back end sums at most {MAX_K} terms, "
            f"but a and b have an inner size of {problem.k}"
        )
    sizes = (*problem.batch, 1, 1)
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    (inner, outer), looped = sorted(by_size[:2]), by_size[2:]
    for index in itertools.product(*(range(sizes[axis]) for axis in looped)):
        product = product_at(problem, (inner, outer), dict(zip(looped, index, strict=True)))
        yield from _within_limits(_row_major(product), product.operand_bytes)


def product_at(problem: MatmulProblem, axes: tuple[int, int], index: Mapping[int, int]) -> Product:
    """The product over two batch `axes` of `problem`, at `index` along the others."""
    sizes = (*problem.batch, 1, 1)
    return Product(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        batch=(sizes[axes[0]], sizes[axes[1]]),
        dtype=problem.a.dtype,
        a=view_at("a", problem.a, axes, index),
        b=view_at("b", problem.b, axes, index).transposed(),
        out=view_at("out", problem.out, axes, index),
        chunk=problem.chunk,
        batch_invariant=problem.batch_invariant,
        tf32=problem.uses_tf32,
        bias=view_at("bias", problem.bias, axes, index) if problem.bias else None,
        residual=view_at("residual", problem.residual, axes, index) if problem.residual else None,
        activation=problem.activation,
    )


def view_at(name: str, matrices: Matrices, axes: tuple[int, int], index: Mapping[int, int]) -> View:
    size, steps = matrices.dtype.itemsize, (*matrices.batch_strides, 0, 0)
    row, column = size * matrices.row_stride, size * matrices.column_stride
    inner, outer = size * steps[axes[0]], size * steps[axes[1]]
    view = View(Buffer(name), size, row, column, inner, outer, matrices.misalignment)
    return view.moved(size * sum(i * steps[axis] for axis, i in index.items())) if index else view


def _row_major(product: Product) -> Product:
    """Kernels write fastest along rows, so a column-major `out` is computed as its transpose.

    Not so in fp32, where swapping the operands would reorder the products of their components.
    """
    out = product.out
    column_major = out.row == out.itemsize != out.column
    return product.transposed() if column_major and product.a.itemsize == 2 else product


def _within_limits(product: Product, room: int) -> Iterator[Product]:
    """Halves the longest dimension until the kernels' counters hold the product.

    It also halves until the partials take at most `room` bytes, which only broadcasting exceeds.
    """
    extents = [product.m, product.n, *product.batch]
    chunks = ceil_div(product.k, product.chunk)
    if chunks == 1:
        fits = product.tiles((16, 16)) <= MAX_EXTENT
    else:  # The reduce kernel counts vectors of partials.
        size = max(chunks, 1) * product.partials_bytes
        fits = size <= 4 * PARTIALS_VECTOR * MAX_EXTENT and (chunks == 0 or size <= room)
    if fits and max(extents) <= MAX_EXTENT:
        yield product
        return
    axis = extents.index(max(extents))
    half = extents[axis] // 2
    for start, size in ((0, half), (half, extents[axis] - half)):
        m, n, inner, outer = (size if i == axis else extent for i, extent in enumerate(extents))
        part = product._replace(m=m, n=n, batch=(inner, outer))
        yield from _within_limits(_starting_at(part, axis, start), room)


def _starting_at(product: Product, axis: int, steps: int) -> Product:
    """The product that starts `steps` further along M, N or a batch dimension."""

    def moved(view: View, along_m: int, along_n: int) -> View:
        return view.moved(steps * (along_m, along_n, view.inner, view.outer)[axis])

    out, bias, residual = product.out, product.bias, product.residual
    return product._replace(
        a=moved(product.a, product.a.row, 0),
        b=moved(product.b, 0, product.b.row),
        out=moved(out, out.row, out.column),
        bias=bias and moved(bias, bias.row, bias.column),
        residual=residual and moved(residual, residual.row, residual.column),
    )
