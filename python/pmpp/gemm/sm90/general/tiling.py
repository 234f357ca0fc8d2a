"""The ways in which the kernel can cover a product."""

from collections.abc import Iterator
from typing import NamedTuple

from pmpp.core.card import Card
from pmpp.gemm.product import Product
from pmpp.gemm.sm90.hardware import max_clusters
from pmpp.gemm.split_k import max_splits, slice_length
from pmpp.problems.matmul import RADIX


class Tiling(NamedTuple):
    """A variant, and how its CTAs are launched."""

    #: One consumer warpgroup's share of a tile, and the terms of K in a stage.
    rows: int
    width: int
    stage_k: int
    consumers: int = 1
    #: Whether two consumers take turns at tiles. Otherwise each takes half of a taller one.
    ping_pong: bool = False
    #: The CTAs of a cluster along M, which share `b`, and along N, which share `a`.
    cluster: tuple[int, int] = (1, 1)
    splits: int = 1
    #: Whether a CTA adds up the chunks of K itself, so that there are no partials.
    reduces_in_cta: bool = False

    def slice_k(self, product: Product) -> int:
        """The terms that a CTA sums for one tile."""
        if self.reduces_in_cta:
            return RADIX * product.chunk
        return slice_length(product, self.splits, self.stage_k)

    @property
    def height(self) -> int:
        return self.rows if self.ping_pong else self.rows * self.consumers

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """The rows and columns that a whole cluster covers."""
        return self.height * self.cluster[0], self.width * self.cluster[1]

    @property
    def panel(self) -> int:
        """The columns in one swizzled row of shared memory, for a row-major `b` and the result."""
        return min(self.width, 64)


_16_BIT = (
    Tiling(64, 32, 256),
    Tiling(64, 64, 128),
    Tiling(64, 128, 64, cluster=(1, 2)),
    Tiling(64, 128, 64, consumers=2),
    Tiling(64, 192, 64, cluster=(4, 1)),
    Tiling(64, 192, 64, consumers=2),
    Tiling(64, 256, 64, consumers=2),
    Tiling(64, 256, 64, consumers=2, cluster=(2, 1)),
    Tiling(128, 128, 64, consumers=2, ping_pong=True),
    Tiling(128, 128, 64, consumers=2, ping_pong=True, cluster=(1, 2)),
)
#: By operand format. Each is the fastest for some range of shapes.
TILINGS = {
    "float16": _16_BIT,
    "bfloat16": _16_BIT,
    "bf16x3": (
        Tiling(64, 32, 64),
        Tiling(64, 128, 64),
        Tiling(64, 128, 64, consumers=2, cluster=(2, 1)),
    ),
    "tf32": (
        Tiling(64, 64, 32),
        Tiling(64, 64, 32, consumers=2),
        Tiling(64, 256, 32, consumers=2),
        Tiling(64, 256, 32, consumers=2, cluster=(2, 1)),
    ),
}
#: For a skewed `a`, whose rows the consumers shift into place.
SHIFTED = (
    Tiling(64, 192, 64, consumers=2, cluster=(1, 2), reduces_in_cta=True),
    Tiling(64, 256, 64, consumers=2),
)


def candidates(product: Product, card: Card) -> Iterator[Tiling]:
    """Every tiling that can compute `product`. Ping-pong cannot take K in slices."""
    most = 1 if product.margin else max_splits(product)
    for tiling in SHIFTED if product.a.boundary else TILINGS[product.format]:
        if tiling.reduces_in_cta and product.k > RADIX * product.chunk:
            continue
        if product.k <= product.chunk or not tiling.ping_pong:
            yield tiling
        if most > 1 and not (tiling.ping_pong or tiling.reduces_in_cta):
            room = max_clusters(tiling.cluster_size, card) // product.tiles(tiling.cluster_tile)
            if room > 1:
                yield tiling._replace(splits=min(room, most))
