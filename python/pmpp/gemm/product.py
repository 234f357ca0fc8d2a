"""A matmul problem as the CUDA kernels take it: byte strides and two batch dimensions."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up, size_class
from pmpp.core.plan import Buffer, Settings
from pmpp.problems.alignment import is_whole_vectors, rows_start_aligned
from pmpp.problems.matmul import MatmulProblem, Matrices, batch_class

#: In the order of `Activation` in activation.cuh.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
#: Kernels count rows, columns and tiles in 31 bits, with room to step past the end.
MAX_EXTENT = 1 << 30
MAX_DEPTH = (1 << 31) - (1 << 16)
#: Rows of partial sums are padded to whole runs of this many, which the reduce kernel loads as one.
RUN = 4


class View(NamedTuple):
    """Matrices in a buffer. Strides are in bytes, and 0 where broadcast or of size one."""

    buffer: Buffer
    itemsize: int
    row: int
    column: int
    inner: int = 0
    outer: int = 0
    misalignment: int = 0
    #: From one plane of an fp32 operand in pieces to the next.
    plane: int = 0
    #: For a skewed matrix (skew.py), the bytes between the boundaries that TMA starts on.
    boundary: int = 0

    def transposed(self) -> "View":
        return self._replace(row=self.column, column=self.row)

    def moved(self, offset: int) -> "View":
        return self._replace(
            buffer=Buffer(self.buffer.name, self.buffer.offset + offset),
            misalignment=(self.misalignment + offset) % VECTOR_BYTES,
        )

    def stored(self, batch: tuple[int, int]) -> tuple[int, int]:
        """`batch`, with 1 for a dimension along which the view is broadcast."""
        return batch[0] if self.inner else 1, batch[1] if self.outer else 1

    def has_aligned_rows(self, columns: int, alignment: int) -> bool:
        """Whether every row is contiguous and starts on a multiple of `alignment` bytes."""
        contiguous = columns == 1 or self.column == self.itemsize
        strides = self.row, self.inner, self.outer
        return contiguous and rows_start_aligned(self.misalignment, *strides, alignment=alignment)

    def has_whole_vectors(self, columns: int) -> bool:
        """Whether every row both starts and ends on a 16-byte boundary."""
        ends = is_whole_vectors(columns * self.itemsize)
        return ends and self.has_aligned_rows(columns, VECTOR_BYTES)

    def is_paired(self, columns: int) -> bool:
        """Whether every even column and the next can be moved as one."""
        return columns % 2 == 0 and self.has_aligned_rows(columns, 2 * self.itemsize)

    def strided(self, columns: int) -> tuple[int, ...]:
        """The fields of a `Strided` in strided.cuh."""
        strides = (self.row, self.column, self.inner, self.outer)
        return (*strides, self.itemsize, self.is_paired(columns))

    def typical(self) -> "View":
        """The view with only what a choice of kernel reads: contiguity, alignment, broadcasting."""

        def kind(stride: int) -> int:
            if stride == 0 or stride == self.itemsize:
                return self.itemsize if stride else 0
            return 4 * VECTOR_BYTES + (self.itemsize if stride % VECTOR_BYTES else 0)

        strides = map(kind, (self.row, self.column, self.inner, self.outer))
        return View(Buffer(self.buffer.name), self.itemsize, *strides)._replace(
            misalignment=self.itemsize if self.misalignment else 0,
            plane=kind(self.plane),
            boundary=self.boundary,
        )


@dataclass(frozen=True)
class Product:
    """What one launch computes. Both operands have K along their columns: `b` is N×K."""

    m: int
    n: int
    k: int
    #: Inner, outer.
    batch: tuple[int, int]
    dtype: torch.dtype
    a: View
    b: View
    out: View
    #: The problem's, so it does not follow `n` when the product is transposed or cut.
    chunk: int
    batch_invariant: bool = True
    tf32: bool = False
    bias: View | None = None
    residual: View | None = None
    activation: str | None = None
    #: Above 1, the inner batch index counts classes of one matrix's rows (skew.py).
    classes: int = 1
    #: Whether `out` gets the activation's input, and a second output its result. Hopper only.
    keeps_sums: bool = False

    @property
    def count(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def form(self) -> str:
        """The name, in kernels' names, of the form in format.cuh that the operands take."""
        if self.dtype == torch.float32:
            return "tf32" if self.tf32 else "pieces"
        return str(self.dtype).removeprefix("torch.")

    @property
    def operand_bytes(self) -> int:
        """Of both operands, where one that is broadcast over the batch counts once."""
        a, b = (math.prod(view.stored(self.batch)) for view in (self.a, self.b))
        return (a * self.m + b * self.n) * self.k * self.dtype.itemsize

    @property
    def part_bytes(self) -> int:
        """Of the partial sums of one span of K."""
        return 4 * self.count * self.m * round_up(self.n, RUN)

    @property
    def margin(self) -> int:
        """The most columns by which the tiles of a skewed `out` begin early."""
        return max(self.out.boundary // self.out.itemsize - 1, 0)

    def grid(self, tile: tuple[int, int]) -> tuple[int, int]:
        """The tiles down and across one matrix, as `Schedule` counts them."""
        return ceil_div(self.m, tile[0]), ceil_div(self.n + self.margin, tile[1])

    def tiles(self, tile: tuple[int, int]) -> int:
        return math.prod(self.grid(tile)) * self.count

    def transposed(self) -> "Product":
        """The same sums into the same memory, with the operands' roles swapped."""
        return replace(
            self,
            m=self.n,
            n=self.m,
            a=self.b,
            b=self.a,
            out=self.out.transposed(),
            bias=self.bias and self.bias.transposed(),
            residual=self.residual and self.residual.transposed(),
        )

    def upright(self) -> "Product":
        """This product or its transpose, whichever has its shorter side across."""
        return self.transposed() if self.m < self.n else self

    def typical(self) -> "Product":
        """The product that stands for this one's size class.

        An N or K that is no multiple of 8, or of 64, stays so, and a sum of one chunk stays one.
        In fp32 each row has to be cut into pieces, so up to four are a class of their own.
        """

        def few(size: int) -> int:
            return next((x for x in (2, 3, 4) if self.form == "pieces" and size == x), 0)

        def extent(size: int) -> int:
            top = min(size_class(size), self.chunk) if size <= self.chunk else size_class(size)
            if size > 1 and size % 8:
                return top - 1
            return top - 8 if size % 64 and not top % 64 else top

        return replace(
            self,
            m=few(self.m) or size_class(self.m),
            n=few(self.n) or extent(self.n),
            k=extent(self.k),
            batch=(batch_class(self.batch[0]), batch_class(self.batch[1])),
            a=self.a.typical(),
            b=self.b.typical(),
            out=self.out.typical(),
            bias=self.bias and self.bias.typical(),
            residual=self.residual and self.residual.typical(),
        )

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
            **{name: view.strided(self.n) if view else (0,) * 6 for name, view in views.items()},
        }

    def settings(self, tile: tuple[int, int], band: int = 1) -> Settings:
        """What `Schedule` and `Epilogue` read."""
        return {
            **self.epilogue_settings(),
            "batch": self.batch,
            "tile": tile,
            "classes": self.classes,
            "margin": self.margin,
            "band": min(band, self.grid(tile)[0]),
        }


def products(problem: MatmulProblem) -> Iterator[Product]:
    """The launches' worth of work in `problem`; one, but for three or more batch dimensions."""
    if problem.k > MAX_DEPTH:
        raise ValueError(
            f"pmpp.matmul: the CUDA back end sums at most {MAX_DEPTH} terms, "
            f"but a and b have an inner size of {problem.k}"
        )
    sizes = (*problem.batch, 1, 1)
    by_size = sorted(range(len(sizes)), key=lambda axis: -sizes[axis])
    (inner, outer), looped = sorted(by_size[:2]), by_size[2:]

    def view(name: str, index: tuple[int, ...]) -> View:
        matrices: Matrices = getattr(problem, name)
        size = matrices.dtype.itemsize
        steps = [size * stride for stride in (*matrices.batch_strides, 0, 0)]
        row, column = size * matrices.row_stride, size * matrices.column_stride
        whole = View(
            Buffer(name), size, row, column, steps[inner], steps[outer], matrices.misalignment
        )
        return whole.moved(sum(i * steps[axis] for i, axis in zip(index, looped, strict=True)))

    for index in itertools.product(*(range(sizes[axis]) for axis in looped)):
        product = Product(
            m=problem.m,
            n=problem.n,
            k=problem.k,
            batch=(sizes[inner], sizes[outer]),
            dtype=problem.a.dtype,
            a=view("a", index),
            b=view("b", index).transposed(),
            out=view("out", index),
            chunk=problem.chunk,
            batch_invariant=problem.batch_invariant,
            tf32=problem.uses_tf32,
            bias=view("bias", index) if problem.bias else None,
            residual=view("residual", index) if problem.residual else None,
            activation=problem.activation,
        )
        yield from _within_limits(_along_rows(product), product.operand_bytes)


def _along_rows(product: Product) -> Product:
    """Kernels write fastest along rows, so a column-major `out` is computed as its transpose.

    Not so in fp32, where swapping the operands would reorder the products of their planes.
    """
    out = product.out
    column_major = out.row == out.itemsize != out.column
    return product.transposed() if column_major and product.a.itemsize == 2 else product


def _within_limits(product: Product, room: int) -> Iterator[Product]:
    """Halves the longest dimension until the kernels' counters hold the product.

    Also until the sums of its chunks take at most `room` bytes, as they do unless it broadcasts.
    """
    extents = [product.m, product.n, *product.batch]
    chunks = ceil_div(product.k, product.chunk)
    if chunks == 1:
        fits = product.tiles((16, 16)) <= MAX_EXTENT
    else:  # The reduce kernel counts runs.
        sums = max(chunks, 1) * product.part_bytes
        fits = sums <= 4 * RUN * MAX_EXTENT and (chunks == 0 or sums <= room)
    if fits and max(extents) <= MAX_EXTENT:
        yield product
        return
    axis = extents.index(max(extents))
    half = extents[axis] // 2
    for start, size in ((0, half), (half, extents[axis] - half)):
        m, n, inner, outer = (size if i == axis else extent for i, extent in enumerate(extents))
        piece = replace(product, m=m, n=n, batch=(inner, outer))
        yield from _within_limits(starting_at(piece, axis, start), room)


def starting_at(product: Product, axis: int, steps: int) -> Product:
    """The product that starts `steps` further along M, N or a batch dimension."""

    def moved(view: View, along_m: int, along_n: int) -> View:
        return view.moved(steps * (along_m, along_n, view.inner, view.outer)[axis])

    out, bias, residual = product.out, product.bias, product.residual
    return replace(
        product,
        a=moved(product.a, product.a.row, 0),
        b=moved(product.b, 0, product.b.row),
        out=moved(out, out.row, out.column),
        bias=bias and moved(bias, bias.row, bias.column),
        residual=residual and moved(residual, residual.row, residual.column),
    )
