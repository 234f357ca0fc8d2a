"""Checks that several ops share."""

from collections.abc import Collection, Sequence

import torch

from pmpp.core.sizes import agree


def common_device(name: str, **tensors: torch.Tensor | None) -> torch.device:
    """The device that all the tensors are on. Absent ones are skipped."""
    (first, device), *others = ((key, t.device) for key, t in tensors.items() if t is not None)
    for argument, other in others:
        if other != device:
            raise ValueError(
                f"pmpp.{name}: {first} is on {device} but {argument} is on {other}; "
                "they must be on the same device"
            )
    return device


def require_tensors(name: str, **arguments: object) -> None:
    """Says in one line which argument is no tensor, where the dispatcher would print all of it."""
    for argument, value in arguments.items():
        if value is not None and not torch.overrides.is_tensor_like(value):
            kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
            raise TypeError(f"pmpp.{name}: {argument} must be a tensor, not {kind}") from None


def require_dtype(
    name: str, argument: str, dtype: torch.dtype, supported: Collection[torch.dtype]
) -> None:
    """Refuses a dtype outside `supported`, and lists those."""
    if dtype not in supported:
        raise TypeError(
            f"pmpp.{name}: {argument} has dtype {dtype}; "
            f"the supported dtypes are {', '.join(map(str, supported))}"
        )


def require_shape(name: str, argument: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if tensor.dim() != len(shape) or not all(map(agree, tensor.shape, shape)):
        raise ValueError(
            f"pmpp.{name}: {argument} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}"
        )
