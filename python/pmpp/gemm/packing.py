"""Which operands the tensor core kernels read in place, and the packing pass for the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, round_up
from pmpp.core.plan import Buffer, Step
from pmpp.gemm.product import Product, View
from pmpp.problems.alignment import LINE_BYTES, packed_pitch


class Copy(NamedTuple):
    """Matrices to be copied into aligned rows, in pieces if `target` has planes."""

    source: View
    target: View
    rows: int
    columns: int
    batch: tuple[int, int]


class Scratch:
    """Hands out consecutive pieces of a plan's scratch memory."""

    def __init__(self) -> None:
        self.bytes = 0

    def take(self, count: int) -> Buffer:
        start = round_up(self.bytes, LINE_BYTES)
        self.bytes = start + count
        return Buffer("scratch", start)


def is_transposed(view: View, k: int) -> bool:
    """Whether an operand that kernels can read is contiguous along its rows and not along K."""
    return not view.has_aligned_rows(k, VECTOR_BYTES)


def packed(product: Product, scratch: Scratch, by_tma: bool) -> tuple[Product, list[Step]]:
    """`product` with operands that TMA, or else `cp.async`, can read, and the steps for that."""
    a, copies_a = readable(product.a, product.m, product, scratch, by_tma, along_k=False)
    b, copies_b = readable(product.b, product.n, product, scratch, by_tma, product.margin > 0)
    return replace(product, a=a, b=b), pack(copies_a + copies_b)


def needs_packing(product: Product, card: Card) -> bool:
    return bool(packed(product, Scratch(), by_tma=card.arch == 90)[1])


def readable(
    view: View, rows: int, product: Product, scratch: Scratch, by_tma: bool, along_k: bool
) -> tuple[View, list[Copy]]:
    """`view` if the kernel can read it, or else a copy, with what `pack` needs to make it.

    `along_k` asks for a result that is contiguous along K.
    """
    form = product.form
    k, transposes = product.k, view.itemsize == 2 and not along_k
    if view.boundary or (form != "pieces" and in_lines(view, rows, k, by_tma)):
        return view, []
    if transposes and in_lines(view.transposed(), k, rows, by_tma) and is_transposed(view, k):
        return view, []
    return copied(view, rows, product, scratch, transposes, cuts=form == "pieces")


def copied(
    view: View, rows: int, product: Product, scratch: Scratch, may_transpose: bool, cuts: bool
) -> tuple[View, list[Copy]]:
    """A copy in aligned lines, which `cuts` into planes or keeps the values."""
    if may_transpose and rows > 1 and view.row == view.itemsize != view.column:
        copy = _copy(view.transposed(), product.k, rows, product.batch, cuts, scratch)
        return copy.target.transposed(), [copy]
    copy = _copy(view, rows, product.k, product.batch, cuts, scratch)
    return copy.target, [copy]


def in_lines(view: View, lines: int, length: int, by_tma: bool) -> bool:
    """Whether TMA, or else `cp.async`, can read the view's rows."""
    fits = view.has_aligned_rows(length, VECTOR_BYTES) if by_tma else view.has_whole_vectors(length)
    return fits and (lines == 1 or view.row > 0)


def pack(copies: Sequence[Copy]) -> list[Step]:
    """The one launch that makes up to three `copies`, if there are any."""
    if not copies:
        return []
    settings: dict[str, int | tuple[int, ...]] = {"copies": len(copies)}
    for index, (source, target, rows, columns, batch) in enumerate(copies):
        settings[f"from{index}"] = source.strided(columns)
        settings[f"to{index}"] = target.strided(columns)
        settings[f"sizes{index}"] = (rows, columns, *batch)
        settings[f"plane{index}"] = target.plane
    buffers = [view.buffer for copy in copies for view in (copy.source, copy.target)]
    return [Step(f"matmul_pack_{copies[0].source.itemsize}", buffers, settings)]


def _copy(
    view: View, rows: int, columns: int, batch: tuple[int, int], cuts: bool, scratch: Scratch
) -> Copy:
    planes, itemsize = (3, 2) if cuts else (1, view.itemsize)
    inner, outer = view.stored(batch)
    pitch = packed_pitch(columns * itemsize)
    plane = inner * rows * pitch
    target = View(
        scratch.take(outer * planes * plane),
        itemsize,
        row=pitch,
        column=itemsize,
        inner=rows * pitch if inner > 1 else 0,
        outer=planes * plane if outer > 1 else 0,
        plane=plane if planes > 1 else 0,
    )
    return Copy(view, target, rows, columns, (inner, outer))
