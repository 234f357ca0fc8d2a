"""The ways in which the Hopper kernel can cover a product."""

from typing import NamedTuple

from pmpp.csrc.variants import VARIANTS
from pmpp.gemm.product import Product
from pmpp.gemm.split_k import span_of
from pmpp.problems.matmul import RADIX

SLAB_BYTES = 128


class Tiling(NamedTuple):
    """A compiled kernel, and how blocks of it are put to work."""

    #: One consumer's share of a tile, and how much of K a stage holds.
    rows: int
    width: int
    depth: int
    consumers: int = 1
    #: Whether two consumers take turns at tiles; otherwise each takes half of a taller one.
    ping_pong: bool = False
    #: Blocks down and across. Those in one column share `b`, and those in one row `a`.
    cluster: tuple[int, int] = (1, 1)
    #: Without batch invariance, the spans that K is cut into.
    splits: int = 1
    #: Whether it covers the transposed product, which offers M the choice of widths.
    transposed: bool = False
    #: Whether a block adds up all chunks of its tile: `kFolds` in params.cuh.
    folds: bool = False

    @property
    def height(self) -> int:
        return self.rows if self.ping_pong else self.rows * self.consumers

    @property
    def blocks(self) -> int:
        """In a cluster."""
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_tile(self) -> tuple[int, int]:
        """The rows and columns that a whole cluster covers."""
        return self.height * self.cluster[0], self.width * self.cluster[1]

    @property
    def panel(self) -> int:
        return 64 if self.width % 64 == 0 else 32 if self.width % 32 == 0 else 16

    @property
    def panels(self) -> int:
        """Of 16 rows by `panel`, in a consumer warp's share."""
        return self.rows // 64 * (self.width // self.panel)

    @property
    def roomy(self) -> bool:
        """Whether the sums leave registers for the general epilogue: `kHasRoom` in params.cuh."""
        return self.rows * self.width <= 128 * 128

    def span(self, product: Product) -> int:
        """The terms that a block sums for one tile."""
        return product.chunk * RADIX if self.folds else span_of(product, self.splits, self.depth)

    def kernel(self, form: str, shifted: bool = False) -> str:
        size = f"{self.rows}x{self.width}x{self.depth}"
        return f"matmul_hopper_{form}_{size}" + "_shifted" * shifted


def _built(form: str, *tilings: Tiling, shifted: bool = False) -> tuple[Tiling, ...]:
    """Those whose kernel is in the table of variants."""
    return tuple(tiling for tiling in tilings if tiling.kernel(form, shifted) in VARIANTS)


# Each is the fastest for some range of shapes. More cost planning time, and new sizes build time.
_SIXTEEN_BIT = (
    Tiling(64, 16, 256),
    Tiling(64, 32, 128, cluster=(1, 4)),
    Tiling(64, 32, 256),
    Tiling(64, 64, 128),
    Tiling(64, 64, 128, cluster=(1, 2)),
    Tiling(64, 64, 128, cluster=(2, 2)),
    Tiling(64, 64, 64, consumers=2, cluster=(1, 2)),
    Tiling(64, 96, 64, consumers=2, cluster=(1, 4)),
    Tiling(64, 96, 64, consumers=2, cluster=(1, 4), transposed=True),
    Tiling(64, 128, 64, cluster=(1, 2)),
    Tiling(64, 128, 64, cluster=(1, 2), transposed=True),
    Tiling(64, 128, 64, consumers=2),
    Tiling(64, 128, 64, consumers=2, cluster=(1, 2)),
    Tiling(64, 128, 64, consumers=2, cluster=(2, 2)),
    Tiling(64, 160, 64, consumers=2, cluster=(1, 2)),
    Tiling(64, 160, 64, consumers=2, cluster=(1, 2), transposed=True),
    Tiling(64, 192, 64, cluster=(4, 1)),
    Tiling(64, 192, 64, consumers=2),
    Tiling(64, 192, 64, consumers=2, ping_pong=True),
    Tiling(64, 224, 64, consumers=2, cluster=(2, 1)),
    Tiling(64, 224, 64, consumers=2, cluster=(2, 1), transposed=True),
    Tiling(64, 256, 64, consumers=2),
    Tiling(64, 256, 64, consumers=2, cluster=(2, 1)),
    Tiling(128, 128, 64, consumers=2, ping_pong=True),
    Tiling(128, 128, 64, consumers=2, ping_pong=True, cluster=(1, 2)),
    Tiling(128, 192, 64, consumers=2, ping_pong=True),
    Tiling(128, 192, 64, consumers=2, ping_pong=True, transposed=True),
    Tiling(128, 192, 64, consumers=2, ping_pong=True, cluster=(2, 1)),
    Tiling(128, 192, 64, consumers=2, cluster=(1, 2), transposed=True),
)
#: By operand format.
TILINGS = {
    "float16": _built("float16", *_SIXTEEN_BIT),
    "bfloat16": _built("bfloat16", *_SIXTEEN_BIT),
    "pieces": _built(
        "pieces",
        Tiling(64, 32, 64),
        Tiling(64, 128, 64),
        Tiling(64, 128, 64, consumers=2, cluster=(2, 1)),
    ),
    "tf32": _built(
        "tf32",
        Tiling(64, 64, 32),
        Tiling(64, 64, 32, consumers=2),
        Tiling(64, 256, 32, consumers=2),
        Tiling(64, 256, 32, consumers=2, cluster=(2, 1)),
    ),
}
#: For a skewed `a`. Its rows take twice the requests, so multicast pays.
SHIFTED = _built(
    "float16",
    Tiling(64, 192, 64, consumers=2, cluster=(1, 2)),
    Tiling(64, 192, 64, consumers=2, cluster=(2, 1)),
    Tiling(64, 256, 64, consumers=2, cluster=(2, 1)),
    Tiling(64, 256, 64, consumers=2),
    shifted=True,
)
