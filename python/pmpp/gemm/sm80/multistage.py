"""The family of mma.sync kernels that serves every product from sm_80 on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.core.plan import Step
from pmpp.gemm.family import Family
from pmpp.gemm.packing import Scratch, is_transposed, packed
from pmpp.gemm.product import Product, View
from pmpp.gemm.split_k import in_spans, most_splits, span_of

DEPTH = 64
#: Tile rows that go across together: more reuse of `b` in L2 against more of `a` to keep there.
BAND = 8


class Tiling(NamedTuple):
    side: int
    splits: int = 1


def arrange(product: Product, card: Card, scratch: Scratch) -> tuple[Product, list[Step]]:
    """These kernels have no TF32, so fp32 keeps its full accuracy."""
    return packed(replace(product, tf32=False), scratch, by_tma=False)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    yield Tiling(64)
    if product.form != "pieces":
        yield Tiling(128)
    splits = min(card.num_sms // product.tiles((64, 64)), most_splits(product))
    if splits > 1:
        yield Tiling(64, splits)


def cost(product: Product, tiling: Tiling, card: Card) -> float:
    """The elements that the busiest multiprocessor loads."""
    span = min(span_of(product, tiling.splits, DEPTH), product.k)
    blocks = product.tiles((tiling.side, tiling.side)) * ceil_div(product.k, span)
    return ceil_div(blocks, card.num_sms) * 2 * tiling.side * span


def steps(product: Product, tiling: Tiling, card: Card, scratch: Scratch) -> list[Step]:
    span = span_of(product, tiling.splits, DEPTH)

    def operand(view: View, rows: int) -> tuple[int, ...]:
        transposed = is_transposed(view, product.k)
        pitch = view.column if transposed else view.row
        return (rows, transposed, pitch, view.inner, view.plane, view.outer)

    def launch(product: Product, spans: int) -> Step:
        settings = {
            **product.settings((tiling.side, tiling.side), BAND),
            "a": operand(product.a, product.m),
            "b": operand(product.b, product.n),
            "k": product.k,
            "span": span,
            "spans": spans,
        }
        buffers = [product.a.buffer, product.b.buffer, *product.epilogue_buffers()]
        return Step(f"matmul_ampere_{product.form}_{tiling.side}", buffers, settings)

    return in_spans(product, span, scratch, launch)


FAMILY = Family(Tiling, lambda product, card: True, candidates, cost, steps, arrange)
