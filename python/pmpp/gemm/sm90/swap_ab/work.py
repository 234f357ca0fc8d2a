"""What one launch of the fitted kernel computes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.packing import is_transposed
from pmpp.gemm.product import Product, View
from pmpp.gemm.sm90.swap_ab.tiling import PIECE, Tiling
from pmpp.problems.matmul import batch_class

#: How much the sizes of groups are expected to differ, beyond chance, as a share of their mean.
SKEW = 0.2
#: With fewer tokens in a tile, the wait for TMA's last store costs more than TMA saves.
FEWEST_TMA_TOKENS = 64
#: TMA's larger buffers are not worth leaving fewer stages than these.
FEWEST_STAGES = 4


class Work(NamedTuple):
    """A product that may be gated, grouped or both."""

    product: Product
    #: The weights whose product multiplies the activated one.
    up: View | None = None
    #: In bytes. With offsets, the inner batch index counts groups of the rows.
    offsets_stride: int | None = None
    #: Whether `product` is the transpose of the call's.
    is_swapped: bool = False

    @property
    def groups(self) -> int:
        """0 for a dense product."""
        return 0 if self.offsets_stride is None else self.product.batch[0]

    @property
    def transposed(self) -> bool:
        """Whether the weights are contiguous along N."""
        return is_transposed(self.product.b, self.product.k)

    @property
    def has_transposed_tokens(self) -> bool:
        """As in a weight's gradient. They are served in whole pieces, beside such weights."""
        product = self.product
        return (
            is_transposed(product.a, product.k)
            and self.transposed
            and not (self.groups or self.up or product.m % PIECE or product.n % PIECE)
        )

    @property
    def matrices(self) -> int:
        """Of weights."""
        return 1 if self.up is None else 2

    @property
    def writes_vectors(self) -> bool:
        called = self.product.transposed() if self.is_swapped else self.product
        return called.out.itemsize == 2 and called.out.has_whole_vectors(called.n)

    def writes_by_tma(self, tiling: Tiling, card: Card) -> Any:
        is_plain = not (self.groups or self.up or self.product.activation or self.is_swapped)
        is_large = (tiling.tokens >= FEWEST_TMA_TOKENS) & (tiling.piece == PIECE)
        stages = [
            (card.shared_memory - tiling.ring_offset(each)) // tiling.stage_bytes
            for each in (False, True)
        ]
        has_room = (stages[1] == stages[0]) | (stages[1] >= FEWEST_STAGES)
        return (is_plain and self.writes_vectors) & is_large & has_room

    @property
    def can_swap(self) -> bool:
        """Tokens must be contiguous along K, and a bias must run along the weights."""
        is_bare = not (self.groups or self.up or self.product.bias)
        return is_bare and self.writes_vectors and not self.transposed

    def under(self, swapped: bool) -> "Work":
        """The work as the kernel sees it."""
        return Work(self.product.transposed(), is_swapped=True) if swapped else self

    @property
    def is_swiglu(self) -> bool:
        """Whether it is gated as in nearly all models, for which the epilogue is quicker."""
        product = self.product
        is_bare = not (product.bias or product.keeps_sums) and self.writes_vectors
        return self.up is not None and product.activation == "silu" and is_bare

    @property
    def is_loaded_by_pieces(self) -> bool:
        """A box that takes several pieces cannot clip the last."""
        return self.transposed and self.product.n % PIECE != 0

    @property
    def takes_spans(self) -> bool:
        """Whether the outer batch index is free to count spans of K, whose sums are added later."""
        return not (self.groups or self.up) and self.product.batch[1] == 1

    @property
    def group_rows(self) -> tuple[float, float]:
        """The likely mean and deviation of the rows in a group that has any."""
        m, groups = self.product.m, self.groups
        mean = m / (groups * (1 - (1 - 1 / groups) ** m))
        return mean, (mean + (SKEW * mean) ** 2) ** 0.5

    def evicts_first(self, tiling: Tiling, card: Card) -> Any:
        """Whether L2 should drop first the weights that one block alone reads.

        It could not keep them for the next call anyway. Only the longest runs lose by it.
        """
        product = self.product
        count = math.prod(product.b.stored(product.batch))
        used = min(count, product.m) if self.groups else count
        size = 2 * used * self.matrices * product.n * product.k
        least = card.l2_bytes // (4 if self.groups else 2)  # The next call has other experts.
        is_large = (
            count == product.count and not self.is_swapped and least < size < 8 * card.l2_bytes
        )
        return is_large & (tiling.down == 1)

    @property
    def goes_across(self) -> bool:
        """Whether tiles go straight across. Neighbours then share the call's larger `b`."""
        return self.is_swapped and self.product.m >= self.product.n

    def goes_in_pairs(self, tiling: Tiling, card: Card) -> Any:
        """Whether just two rows of tiles go across together, since L2 keeps all the weights."""
        product = self.product
        weights_stay = 2 * self.matrices * product.n * product.k <= card.l2_bytes // 3
        is_tall = not (self.groups or self.is_swapped) and product.m >= product.n
        return (is_tall and weights_stay) & (tiling.blocks == 1)

    def typical(self) -> "Work":
        """The work that stands for this one's size class."""
        product = self.product.typical()
        if self.groups:  # Each of a few rows may bring a weight of its own.
            product = replace(product, m=batch_class(self.product.m))
        return Work(product, self.up and self.up.typical(), self.offsets_stride)

    def columns(self, tiling: Tiling) -> int:
        """Of the result, in a block's tile."""
        return tiling.pieces * tiling.piece // self.matrices

    def across(self, tiling: Tiling) -> int:
        """The clusters side by side."""
        return ceil_div(self.product.n, self.columns(tiling) * tiling.across)
