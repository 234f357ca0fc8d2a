"""Which operands the tensor core kernels read in place, and the packing pass for the others."""

from collections.abc import Sequence
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import round_up
from pmpp.core.plan import Buffer, Step
from pmpp.gemm.product import Product, View
from pmpp.problems.alignment import LINE_BYTES, packed_pitch


class Copy(NamedTuple):
    """Matrices to be copied into aligned rows, and split into bf16x3 if `target` has components."""

    source: View
    target: View
    rows: int
    columns: int
    batch: tuple[int, int]


class Scratch:
    """Hands out consecutive parts of a plan's scratch memory."""

    def __init__(self) -> None:
        self.bytes = 0

    def take(self, count: int) -> Buffer:
        start = round_up(self.bytes, LINE_BYTES)
        self.bytes = start + count
        return Buffer("scratch", start)


def is_transposed(view: View, k: int) -> bool:
    """Whether an operand that kernels can read is contiguous along M or N, and not along K."""
    return not view.has_aligned_rows(k)


def has_loadable_rows(view: View, rows: int, columns: int, by_tma: bool) -> bool:
    """Whether TMA, or else `cp.async`, can read the view row by row."""
    fits = view.has_aligned_rows(columns) if by_tma else view.has_whole_vectors(columns)
    return fits and (rows == 1 or view.row > 0)


def needs_packing(product: Product, card: Card) -> bool:
    by_tma = card.arch == 90
    a_is_readable = _is_readable(product.a, product.m, product, by_tma, k_major=False)
    return not (a_is_readable and _is_readable(product.b, product.n, product, by_tma, False))


def packed(product: Product, scratch: Scratch, by_tma: bool) -> tuple[Product, list[Step]]:
    """`product` with operands that TMA, or else `cp.async`, can read, and the steps for that."""
    a, copies_a = readable(product.a, product.m, product, scratch, by_tma, k_major=False)
    b, copies_b = readable(product.b, product.n, product, scratch, by_tma, product.margin > 0)
    return product._replace(a=a, b=b), pack(copies_a + copies_b)


def readable(
    view: View, rows: int, product: Product, scratch: Scratch, by_tma: bool, k_major: bool
) -> tuple[View, list[Copy]]:
    """`view` if the kernel can read it, or else a copy, with what `pack` needs to make it.

    `k_major` asks for a result that is contiguous along K.
    """
    if _is_readable(view, rows, product, by_tma, k_major):
        return view, []
    may_transpose = view.itemsize == 2 and not k_major
    return copied(view, rows, product, scratch, may_transpose, product.format == "bf16x3")


def _is_readable(view: View, rows: int, product: Product, by_tma: bool, k_major: bool) -> bool:
    k = product.k
    if view.boundary or (product.format != "bf16x3" and has_loadable_rows(view, rows, k, by_tma)):
        return True
    may_transpose = view.itemsize == 2 and not k_major and is_transposed(view, k)
    return may_transpose and has_loadable_rows(view.transposed(), k, rows, by_tma)


def copied(
    view: View, rows: int, product: Product, scratch: Scratch, may_transpose: bool, splits: bool
) -> tuple[View, list[Copy]]:
    """A copy in aligned rows, which either `splits` fp32 into bf16x3 or keeps the values."""
    if may_transpose and rows > 1 and view.row == view.itemsize != view.column:
        copy = _copy(view.transposed(), product.k, rows, product.batch, splits, scratch)
        return copy.target.transposed(), [copy]
    copy = _copy(view, rows, product.k, product.batch, splits, scratch)
    return copy.target, [copy]


def pack(copies: Sequence[Copy]) -> list[Step]:
    """The one launch that makes up to three `copies`, if there are any."""
    if not copies:
        return []
    settings: dict[str, int | tuple[int, ...]] = {"copies": len(copies)}
    for index, (source, target, rows, columns, batch) in enumerate(copies):
        settings[f"from{index}"] = source.tensor_ref(columns)
        settings[f"to{index}"] = target.tensor_ref(columns)
        settings[f"sizes{index}"] = (rows, columns, *batch)
        settings[f"component_stride{index}"] = target.component
    buffers = [view.buffer for copy in copies for view in (copy.source, copy.target)]
    return [Step(f"gemm_pack_{copies[0].source.itemsize}", buffers, settings)]


def _copy(
    view: View, rows: int, columns: int, batch: tuple[int, int], splits: bool, scratch: Scratch
) -> Copy:
    components, itemsize = (3, 2) if splits else (1, view.itemsize)
    inner, outer = view.stored(batch)
    pitch = packed_pitch(columns * itemsize)
    component = inner * rows * pitch
    target = View(
        scratch.take(outer * components * component),
        itemsize,
        row=pitch,
        column=itemsize,
        inner=rows * pitch if inner > 1 else 0,
        outer=components * component if outer > 1 else 0,
        component=component if splits else 0,
    )
    return Copy(view, target, rows, columns, (inner, outer))
