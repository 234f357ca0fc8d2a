"""The calls that `pmpp tune` tunes for: one in each of the buckets that are most used."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pmpp.registration.call import Call
from pmpp.registration.eager import allocate
from pmpp.registration.library import OPS

_HALF, _FLOAT, _BYTE = torch.float16, torch.float32, torch.uint8


class Sample(NamedTuple):
    name: str
    #: On the meta device, as `out` is.
    call: Call
    out: torch.Tensor


def _sample(op: str, name: str, *tensors: torch.Tensor, **options: Any) -> Sample:
    call = Call.bind(OPS[op], tensors, options)
    dtype = str(tensors[0].dtype).removeprefix("torch.")
    return Sample(f"{op} {dtype} {name}", call, allocate(call.check()))


def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _vadd() -> Iterator[Sample]:
    for dtype, rows in (_HALF, 256), (_FLOAT, 128):
        for scale in 1, 2, 4, 8, 16, 32:
            a = _meta(dtype, rows * scale, 256 * scale)
            name = f"{rows * scale}x{256 * scale}"
            yield _sample("vadd", name, a, a)
            if dtype == _HALF and scale >= 8:
                yield _sample("vadd", f"{name} b.T", a, a.T)
                yield _sample("vadd", f"{name} b a row", a, a[0])


def _grayscale() -> Iterator[Sample]:
    for dtype, least in (_BYTE, 384), (_FLOAT, 192):
        for side in (least << power for power in range(6)):
            yield _sample("grayscale", f"{side}x{side}x3", _meta(dtype, side, side, 3))
            if side >= 4 * least:
                planar = _meta(dtype, 3, side, side)
                yield _sample("grayscale", f"3x{side}x{side}", planar, channel_dim=0)


def _matmul() -> Iterator[Sample]:
    squares = [(side, side, side) for side in (256, 512, 1024, 2048, 4096)]
    layers = [(m, 4096, 4096) for m in (16, 64, 256, 1024, 4096, 8192)]
    for dtype, shapes in (_HALF, [*squares, (8192, 8192, 4096)]), (_FLOAT, squares[2:4]):
        for m, n, k in shapes:
            yield _sample("matmul", f"{m}x{n}x{k}", _meta(dtype, m, k), _meta(dtype, k, n))
    for m, n, k in layers:
        a, weight = _meta(torch.bfloat16, m, k), _meta(torch.bfloat16, n, k)
        yield _sample("matmul", f"{m}x{n}x{k} b.T", a, weight.T)


SAMPLES = {"vadd": _vadd, "grayscale": _grayscale, "matmul": _matmul}
