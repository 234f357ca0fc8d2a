"""The checks and the torch formula that all products over groups of rows share."""

from collections.abc import Callable

import torch

from pmpp.core.checks import require_dtype
from pmpp.core.sizes import agree
from pmpp.ops.matmul.op import CPU_DTYPES, GPU_DTYPES
from pmpp.torch_private.tensors import is_plain


def check_operands(name: str, a: torch.Tensor, grouped: bool, **weights: torch.Tensor) -> None:
    """`a` is (M, K) and each weight (G, K, N); without groups, (..., K) and (K, N)."""
    require_dtype(name, "a", a.dtype, GPU_DTYPES if a.is_cuda else CPU_DTYPES)
    if a.dim() == 0 or (grouped and a.dim() != 2):
        wanted = "(M, K)" if grouped else "(..., K)"
        raise ValueError(f"pmpp.{name}: a has shape {tuple(a.shape)}; it must be {wanted}")
    for argument, weight in weights.items():
        if weight.dtype != a.dtype:
            raise TypeError(
                f"pmpp.{name}: a has dtype {a.dtype} but {argument} has dtype {weight.dtype}"
            )
        if weight.dim() != 2 + grouped or not agree(weight.shape[-2], a.shape[-1]):
            wanted = f"(G, {a.shape[-1]}, N) with" if grouped else f"({a.shape[-1]}, N) without"
            raise ValueError(
                f"pmpp.{name}: {argument} has shape {tuple(weight.shape)}; for a of shape "
                f"{tuple(a.shape)} it must be {wanted} offsets"
            )


def check_offsets(name: str, offsets: torch.Tensor, groups: int) -> None:
    require_dtype(name, "offsets", offsets.dtype, (torch.int32,))
    if offsets.dim() != 1 or not agree(offsets.shape[0], groups):
        raise ValueError(
            f"pmpp.{name}: offsets has shape {tuple(offsets.shape)}; it must be ({groups},), "
            "with the end row of each group"
        )


def slices(name: str, offsets: torch.Tensor, rows: int) -> list[slice] | None:
    """Each group's rows, if `offsets` is in the host's memory. Bad offsets are refused there."""
    if not (offsets.is_cpu and is_plain(offsets)) or torch.jit.is_tracing():
        return None
    ends = offsets.tolist()
    found = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    for group, own in enumerate(found):
        if not own.start <= own.stop <= rows:
            raise ValueError(
                f"pmpp.{name}: offsets[{group}] is {own.stop}; it must lie between "
                f"{own.start}, where that group starts, and the {rows} rows of a"
            )
    return found


def by_group(
    name: str,
    a: torch.Tensor,
    offsets: torch.Tensor,
    columns: int,
    dtype: torch.dtype,
    product: Callable[[torch.Tensor, int], torch.Tensor],
) -> torch.Tensor:
    """`product(rows, group)` for the rows of each group, and zeros below.

    Where the host may not read `offsets`, every group multiplies all rows and keeps its own.
    """
    result = a.new_zeros((a.shape[0], columns), dtype=dtype)
    if (known := slices(name, offsets, a.shape[0])) is not None:
        for group, own in enumerate(known):
            if own.stop > own.start:
                result[own] = product(a[own], group)
        return result
    row = torch.arange(a.shape[0], device=a.device).unsqueeze(1)
    for group in reversed(range(offsets.shape[0])):  # The first that ends past a row has it.
        result = torch.where(row < offsets[group], product(a, group), result)
    return result
