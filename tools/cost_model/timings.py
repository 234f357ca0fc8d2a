"""The recorded timings: a row for each shape and tiling, and the product behind a shape."""

import csv
import gzip
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

from pmpp.gemm.grouped import product_of
from pmpp.gemm.product import Product
from pmpp.gemm.sm90.swap_ab.tiling import Tiling
from pmpp.problems import grouped

#: A file for each card. Both have the same SMs and L2, so one model serves them.
PATHS = sorted(Path(__file__).parent.glob("*.csv.gz"))


class Shape(NamedTuple):
    """A product in bf16."""

    m: int
    n: int
    k: int
    groups: int = 0
    gated: int = 0
    #: 1 if the weights are contiguous along N, where a layer's are along K. 2 if the tokens are
    #: also contiguous along M, as in a weight's gradient.
    transposed: int = 0
    #: Whether GELU is applied.
    activated: int = 0

    @property
    def is_held_out(self) -> bool:
        """True for a quarter of the shapes, which the fit never sees."""
        return zlib.crc32(repr(tuple(self)).encode()) % 4 == 0

    def product(self) -> Product:
        def meta(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.bfloat16, device="meta")

        groups = (self.groups,) if self.groups else ()
        b = meta(*groups, self.k, self.n) if self.transposed else meta(*groups, self.n, self.k).mT
        return product_of(
            grouped.describe(
                meta(self.m, self.n),
                meta(self.k, self.m).T if self.transposed == 2 else meta(self.m, self.k),
                b,
                meta(self.groups).int() if self.groups else None,
                up=b if self.gated else None,
                activation="gelu" if self.activated else "silu" if self.gated else None,
            )
        )


#: Nanoseconds, less those of the torch kernel that comes before each product.
Timings = dict[Shape, dict[Tiling, int]]


def read(path: Path) -> Timings:
    timings: Timings = {}
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            shape, tiling = (kind(*(int(row[x]) for x in kind._fields)) for kind in (Shape, Tiling))
            timings.setdefault(shape, {})[tiling] = int(row["nanoseconds"])
    return timings


def write(timings: Timings, path: Path) -> None:
    with gzip.open(path, "wt", newline="") as file:
        rows = csv.writer(file)
        rows.writerow([*Shape._fields, *Tiling._fields, "nanoseconds"])
        for shape, times in timings.items():
            rows.writerows([*shape, *map(int, tiling), time] for tiling, time in times.items())
