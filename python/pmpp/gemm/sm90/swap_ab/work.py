"""A product as the kernel sees it: its layouts, its way to store, and its order of tiles."""

import math
from typing import Any

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.packing import is_transposed
from pmpp.gemm.product import STEPWISE, Product
from pmpp.gemm.sm90.swap_ab.tiling import ATOM, Tiling

#: How much the sizes of groups are expected to differ, beyond chance, as a share of their mean.
IMBALANCE = 0.2
#: With fewer tokens in a tile, the wait for TMA's last store costs more than TMA saves.
MIN_TMA_TOKENS = 64
#: TMA stores need larger buffers, which are not worth leaving fewer stages than these.
MIN_STAGES = 4


class Work:
    """Its methods take one tiling, or arrays of them."""

    def __init__(self, product: Product, is_swapped: bool = False) -> None:
        self.writes_vectors = product.out.itemsize == 2 and product.out.has_whole_vectors(product.n)
        self.is_swapped = is_swapped
        self.product = product = product.transposed() if is_swapped else product
        #: Whether it is not grouped, gated or joined.
        self.is_dense = not (product.groups or product.up or product.joined)
        #: Whether it needs a variant that has the stepwise activations and a residual.
        self.is_extended = bool(product.residual) or product.activation in STEPWISE
        self.weight_matrices = 2 if product.up else 1
        self.has_transposed_weights = is_transposed(product.b, product.k)
        #: As in a weight's gradient. The kernel loads such operands only in whole atoms.
        self.has_transposed_tokens = (
            self.has_transposed_weights
            and is_transposed(product.a, product.k)
            and self.is_dense
            and not self.is_extended
            and not (product.m % ATOM or product.n % ATOM)
        )
        #: Split-K needs the outer batch index, to count its slices.
        self.can_split_k = self.is_dense and product.batch[1] == 1
        #: Whether tiles are taken row by row, so that neighbours share the call's larger `b`.
        self.rasters_along_n = is_swapped and product.m >= product.n

    @property
    def is_swiglu(self) -> bool:
        """Whether it is gated as in nearly all models, for which the epilogue has a short path."""
        product = self.product
        is_bare = not (product.bias or product.stores_aux) and self.writes_vectors
        return product.up is not None and product.activation in ("silu", "_silu") and is_bare

    @property
    def has_long_epilogue(self) -> bool:
        """Whether it has an activation or a residual, which the epilogue's short paths lack."""
        return bool(self.product.activation or self.product.residual) and not self.is_swiglu

    @property
    def group_rows(self) -> tuple[float, float]:
        """The likely mean and deviation of the rows in a group that has any."""
        m, groups = self.product.m, self.product.groups
        mean = m / (groups * (1 - (1 - 1 / groups) ** m))
        return mean, (mean + (IMBALANCE * mean) ** 2) ** 0.5

    def stores_by_tma(self, tiling: Tiling, card: Card) -> Any:
        is_plain = self.is_dense and not (self.has_long_epilogue or self.is_swapped)
        is_large = (tiling.tokens >= MIN_TMA_TOKENS) & (tiling.atom_rows == ATOM)
        size = tiling.stage_bytes
        before = (card.shared_memory - tiling.pipeline_offset(False)) // size
        after = (card.shared_memory - tiling.pipeline_offset(True)) // size
        has_room = (after == before) | (after >= MIN_STAGES)
        return (is_plain and self.writes_vectors) & is_large & has_room

    def evicts_first(self, tiling: Tiling, card: Card) -> bool:
        """Whether weights that only one CTA reads are loaded with L2's evict-first policy.

        L2 could not keep them for the next call anyway. Only the largest weights lose by it.
        """
        product = self.product
        count = math.prod(product.b.stored(product.batch))
        used = min(count, product.m) if product.groups else count
        size = 2 * used * self.weight_matrices * product.n * product.k
        least = card.l2_bytes // (4 if product.groups else 2)  # The next call has other experts.
        is_read_once = count == product.batch_size and tiling.cluster_m == 1
        return is_read_once and not self.is_swapped and least < size < 8 * card.l2_bytes

    def rasters_in_pairs(self, tiling: Tiling, card: Card) -> bool:
        """Whether a raster group is just two rows of tiles, because L2 keeps all the weights."""
        product = self.product
        weights_stay = 2 * self.weight_matrices * product.n * product.k <= card.l2_bytes // 3
        is_tall = not (product.groups or self.is_swapped) and product.m >= product.n
        return is_tall and weights_stay and tiling.cluster_size == 1

    def columns(self, tiling: Tiling) -> int:
        """The columns of the result in a CTA's tile."""
        return tiling.weights // self.weight_matrices

    def tiles_n(self, tiling: Tiling) -> int:
        """The CTAs' tiles along N. None spans two joined products."""
        parts, columns = self.product.joined or (self.product,), self.columns(tiling)
        return sum(ceil_div(each.n, columns) for each in parts)

    def clusters_n(self, tiling: Tiling) -> int:
        """The cluster tiles along N."""
        return ceil_div(self.tiles_n(tiling), tiling.cluster_n)
