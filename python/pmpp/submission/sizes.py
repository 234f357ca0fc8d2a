"""The sizes at which KernelBot tests and times each op."""

from collections.abc import Sequence

Sizes = tuple[int, ...]


def squares(*sides: int) -> list[Sizes]:
    return [(side, side) for side in sides]


def _cubes(*sides: int) -> list[Sizes]:
    return [(side, side, side) for side in sides]


#: Its tests and then its benchmarks, as (H, W), or (M, N, K) for matmul.
SIZES = {
    "vadd": squares(127, 128, 129, 256, 512, 1024, 2048, 4096, 8192, 16384),
    "grayscale": squares(128, 256, 512, 1024, 2048, 4096, 8192, 16384),
    "matmul": [
        *_cubes(64, 128, 256),
        *((32, 512, 32), (64, 1024, 64)),
        *_cubes(512, 1024, 2048),
        *((1024, 1536, 1024), (2048, 3072, 2048), (4096, 5120, 4096)),
    ],
}


def shapes_of(op: str, sizes: Sequence[int]) -> list[Sizes]:
    """The shapes of the items of `data`."""
    m, n, *k = sizes
    inputs: dict[str, list[Sizes]] = {
        "vadd": [(m, n), (m, n)],
        "grayscale": [(m, n, 3)],
        "matmul": [(m, *k), (*k, n)],
    }
    return [*inputs[op], (m, n)]
