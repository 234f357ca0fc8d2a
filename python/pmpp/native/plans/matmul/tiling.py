"""The ways in which the Hopper kernel can cover a product."""

from typing import NamedTuple

SLAB_BYTES = 128
#: A consumer with more sums than this has no registers for the general epilogue.
MAX_FREE_SUMS = 128 * 128

_SIXTEEN_BIT = (
    (64, 16, 256), (64, 32, 128), (64, 32, 256), (64, 64, 64), (64, 64, 128), (64, 96, 64), (64, 96, 128), (64, 128, 64), (64, 128, 128), (64, 160, 64),
    (64, 192, 64), (64, 224, 64), (64, 256, 64), (128, 128, 64), (128, 160, 64), (128, 192, 64),
)
#: Rows, width and depth of the kernels in csrc/kernels/matmul/hopper, by operand format.
KERNELS = {
    "float16": _SIXTEEN_BIT,
    "bfloat16": _SIXTEEN_BIT,
    "split": ((64, 32, 64), (64, 128, 64)),
    "tf32": ((64, 64, 32), (64, 256, 32)),
}
#: The 16-bit kernels that read a skewed `a`.
SHIFTED_KERNELS = ((64, 192, 64), (64, 256, 64))


class Tiling(NamedTuple):
    """A compiled kernel, and how blocks of it are put to work."""

    #: One consumer's share of a tile, and how much of K a stage holds.
    rows: int
    width: int
    depth: int
    consumers: int = 1
    #: Whether two consumers take turns at tiles; otherwise each takes half of a taller one.
    alternate: bool = False
    #: Blocks down and across. Those in one column share `b`, and those in one row `a`.
    cluster: tuple[int, int] = (1, 1)
    splits: int = 1

    @property
    def height(self) -> int:
        return self.rows if self.alternate else self.rows * self.consumers

    @property
    def panel(self) -> int:
        return 64 if self.width % 64 == 0 else 32 if self.width % 32 == 0 else 16
