"""The shapes that the sweep times: real layers, and seeded draws of every kind of product."""

import math
import random

from timings import Shape

from pmpp.bench.groups import experts
from pmpp.bench.groups.products import LAYERS, ROWS
from pmpp.core.card import H100
from pmpp.gemm.sm90.swap_ab import supports

_random = random.Random(1)


def _between(least: int, most: int, step: int = 1) -> int:
    """Log-uniform."""
    return round(math.exp(_random.uniform(math.log(least), math.log(most))) / step) * step


def _dense(**kind: int) -> Shape:
    return Shape(_between(1, 8192), _between(64, 16384, 64), _between(64, 16384, 64), **kind)


def _with_many_rows(**kind: int) -> Shape:
    return _dense(**kind)._replace(m=_between(100, 4000))


def _large(**kind: int) -> Shape:
    """As in training, where sizes are round."""
    return Shape(*(_between(1024, 8192, 1024) for _ in "mnk"), **kind)


def _grouped(**kind: int) -> Shape:
    groups = _random.choice((8, 32, 64, 128))
    sides = (_between(512, 16384 if groups == 8 else 2048, 128) for _ in range(2))
    return Shape(_between(8, 1024 * groups), *sides, groups, **kind)


def _with_full_groups(**kind: int) -> Shape:
    """As in a prefill, where a group has a few tiles."""
    shape = _grouped(**kind)
    return shape._replace(m=shape.groups * _between(100, 700))


def _with_small_k(**kind: int) -> Shape:
    """Bound by its epilogue."""
    return Shape(_between(100, 8192), _between(256, 16384, 64), _between(16, 256, 16), **kind)


def _with_large_k(**kind: int) -> Shape:
    """A small result, summed in chunks."""
    return Shape(_between(8, 768), _between(32, 768, 8), _between(4096, 32768, 8), **kind)


def _gradient() -> Shape:
    """Of a layer's weight, summed over a batch of tokens."""
    m, n = (_between(512, 12288, 128) for _ in "mn")
    return Shape(m, n, _between(512, 8192, 512), transposed=2)


def real_shapes() -> list[Shape]:
    """Those of the benchmark: layers, KernelBot's sizes, experts and gated layers."""
    kernelbot = [(side,) * 3 for side in (128, 256, 512, 1024, 2048)]
    kernelbot += [(1024, 1536, 1024), (2048, 3072, 2048), (4096, 5120, 4096)]
    return [
        *(Shape(m, n, k) for m in ROWS for n, k in LAYERS),
        *(Shape(*sizes, transposed=1) for sizes in kernelbot),
        *(Shape(m, n, k, gated=1) for m in experts.ROWS for n, k in experts.GATES),
        *(
            Shape(tokens * choices, n, k, groups)
            for groups, choices, n, k in experts.EXPERTS
            for tokens in experts.TOKENS
        ),
    ]


def shapes() -> list[Shape]:
    drawn = [
        *(_dense() for _ in range(130)),
        *(_with_many_rows() for _ in range(120)),
        *(_with_many_rows(transposed=1) for _ in range(25)),
        *(_dense(gated=1) for _ in range(12)),
        *(_with_many_rows(gated=1) for _ in range(12)),
        *(_with_many_rows(activated=1, transposed=index % 2) for index in range(20)),
        *(_grouped(gated=index % 2) for index in range(50)),
        *(_large(transposed=index % 2) for index in range(24)),
        *(_with_full_groups(gated=int(index % 3 == 0)) for index in range(36)),
        *(_grouped(gated=index % 2)._replace(m=_between(2, 8)) for index in range(12)),
        *(_with_small_k() for _ in range(60)),
        *(_with_large_k(transposed=index % 2) for index in range(40)),
        *(_with_many_rows() for _ in range(80)),
        *(_large(transposed=index % 2) for index in range(24)),
        *(_gradient() for _ in range(30)),
    ]
    return [each for each in real_shapes() + drawn if supports(each.product(), H100)]
