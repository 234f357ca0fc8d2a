"""Which operands the tensor core kernels read in place, and the packing pass for the others."""

from dataclasses import replace

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.core.plan import Buffer, Settings, Step
from pmpp.ops.matmul.alignment import LINE_BYTES, packed_pitch
from pmpp.ops.matmul.cuda.product import Product, View

#: The threads of a block in pack.cuh.
PACK_THREADS = 256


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
    a, packs_a = readable(product.a, product.m, product, scratch, by_tma, along_k=False)
    b, packs_b = readable(product.b, product.n, product, scratch, by_tma, product.margin > 0)
    return replace(product, a=a, b=b), packs_a + packs_b


def needs_packing(product: Product, card: Card) -> bool:
    return bool(packed(product, Scratch(), by_tma=card.arch == 90)[1])


def readable(
    view: View, rows: int, product: Product, scratch: Scratch, by_tma: bool, along_k: bool
) -> tuple[View, list[Step]]:
    """`view` if the kernel can read it, or else a copy and the step that makes it.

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
) -> tuple[View, list[Step]]:
    """A copy in aligned lines, which `cuts` into planes or keeps the values, and its step."""
    if may_transpose and rows > 1 and view.row == view.itemsize != view.column:
        copy, step = _pack(view.transposed(), product.k, rows, product.batch, cuts, scratch)
        return copy.transposed(), [step]
    copy, step = _pack(view, rows, product.k, product.batch, cuts, scratch)
    return copy, [step]


def in_lines(view: View, lines: int, length: int, by_tma: bool) -> bool:
    """Whether TMA, or else `cp.async`, can read the view's rows."""
    fits = view.has_aligned_rows(length, VECTOR_BYTES) if by_tma else view.has_whole_vectors(length)
    return fits and (lines == 1 or view.row > 0)


def _pack(
    view: View, rows: int, columns: int, batch: tuple[int, int], cuts: bool, scratch: Scratch
) -> tuple[View, Step]:
    planes, itemsize = (3, 2) if cuts else (1, view.itemsize)
    inner, outer = view.stored(batch)
    row_bytes = columns * itemsize
    pitch = packed_pitch(row_bytes)
    plane = inner * rows * pitch
    copy = View(
        scratch.take(outer * planes * plane),
        itemsize,
        row=pitch,
        column=itemsize,
        inner=rows * pitch if inner > 1 else 0,
        outer=planes * plane if outer > 1 else 0,
        plane=plane if planes > 1 else 0,
    )
    # A transposing block is narrow, so that a warp reads whole sectors down the source's columns.
    widest = 4 if 0 < view.row < view.column else 32
    vectors = min(widest, 1 << (ceil_div(row_bytes, VECTOR_BYTES) - 1).bit_length())
    settings: Settings = {
        "m": rows,
        "n": columns,
        "batch": (inner, outer),
        "tile": (PACK_THREADS // vectors, vectors * VECTOR_BYTES // itemsize),
        "classes": 1,
        "margin": 0,
        "band": 1,
        "vectors": vectors,
        "from": view.strided(columns),
        "to": copy.strided(columns),
        "plane": plane,
    }
    kernel = f"matmul_pack_{'pieces' if planes > 1 else itemsize}"
    return copy, Step(kernel, [view.buffer, copy.buffer], settings)
