"""The shape and layout that torch gives the result of an elementwise op on two tensors."""

from collections.abc import Iterable, Sequence

import torch

from pmpp.core.sizes import broadcast, contiguous_strides, holds


def _equal(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(
        holds(m == n) for m, n in zip(first, second, strict=True)
    )


def broadcast_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    rank = max(a.dim(), b.dim())
    padded = [(1,) * (rank - each.dim()) + tuple(each.shape) for each in (a, b)]
    shape = []
    for dim, (m, n) in enumerate(zip(*padded, strict=True)):
        if (size := broadcast(m, n)) is None:
            raise ValueError(
                f"pmpp.vadd: the shapes of a {tuple(a.shape)} and b {tuple(b.shape)} do not "
                f"broadcast: {m} against {n} in dimension {dim - rank}"
            )
        shape.append(size)
    return tuple(shape)


def _dense_strides(shape: Sequence[int], fastest_first: Iterable[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _is_dense(tensor: torch.Tensor, fastest_first: Iterable[int]) -> bool:
    expected = _dense_strides(tensor.shape, fastest_first)
    return all(
        holds(size == 1) or holds(stride == wanted)
        for size, stride, wanted in zip(tensor.shape, tensor.stride(), expected, strict=True)
    )


def _order(shape: Sequence[int], *tensors: torch.Tensor) -> list[int]:
    """Dimensions, fastest first. The first tensor that is broadcast in neither orders a pair."""
    rank = len(shape)
    all_strides = []
    for tensor in tensors:
        missing = rank - tensor.dim()
        own = zip(tensor.shape, tensor.stride(), shape[missing:], strict=True)
        kept = [0 if holds(n == 1) and not holds(full == 1) else step for n, step, full in own]
        all_strides.append([0] * missing + kept)

    def is_slower(first: int, second: int) -> bool | None:
        for strides in all_strides:
            if holds(strides[first] == 0) or holds(strides[second] == 0):
                continue
            if holds(strides[first] < strides[second]):
                return False
            if holds(strides[first] > strides[second]) or holds(shape[first] > shape[second]):
                return True
        return None

    # The relation is not transitive, so the sort has to be torch's own: insertion by swaps.
    order = list(reversed(range(rank)))
    for moving in range(1, rank):
        for place in reversed(range(moving)):
            slower = is_slower(order[place], order[moving])
            if slower:
                order[place], order[moving] = order[moving], order[place]
                moving = place
            elif slower is not None:
                break
    return order


def result_strides(shape: Sequence[int], a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    """The strides that TensorIterator allocates, dimensions of size 0 and 1 included."""
    row_major = list(reversed(range(len(shape))))
    contiguous = contiguous_strides(shape)
    if _equal(a.shape, b.shape):
        if holds(a.numel() == 0) or (_is_dense(a, row_major) and _is_dense(b, row_major)):
            return contiguous
        channels_last = [1, 3, 2, 0]
        if len(shape) == 4 and _is_dense(a, channels_last) and _is_dense(b, channels_last):
            return _dense_strides(shape, channels_last)
        if _equal(a.stride(), b.stride()):
            rank = [sum(holds(other < own) for other in a.stride()) for own in a.stride()]
            if _is_dense(a, sorted(row_major, key=rank.__getitem__)):
                return a.stride()
    order = _order(shape, a, b)
    return contiguous if order == row_major else _dense_strides(shape, order)
