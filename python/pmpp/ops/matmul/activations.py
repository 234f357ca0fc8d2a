"""The activations that a product's epilogue can apply."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from pmpp.core.triton import Kernel, Triton

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def stepwise(activation: str | None) -> str:
    """The private name of an epilogue with the bits of torch's separate ops, for the compiler.

    It rounds the sum, applies torch's own formula and rounds again. A gated product's other factor
    is rounded too.
    """
    return f"_{activation or 'identity'}"


#: The activation that each of those names holds.
STEPWISE = {stepwise(name): name for name in (None, *ACTIVATIONS)}


def activate(sums: torch.Tensor, activation: str | None, dtype: torch.dtype) -> torch.Tensor:
    """The activation of the sums of a product in `dtype`, still as wide as they are."""
    if activation in STEPWISE:
        return activate(sums.to(dtype), STEPWISE[activation], dtype).to(sums.dtype)
    return sums if activation is None else ACTIVATIONS[activation](sums)


def with_separate_steps(triton: Triton, in_steps: Kernel) -> Triton:
    """Triton's `erf` is not CUDA's, so torch's own ops follow the product of a stepwise call."""

    def prepare(problem: Any, *others: Any) -> Kernel:
        if problem.activation in STEPWISE:
            return torch.no_grad()(in_steps)
        return triton.prepare(problem, *others)

    return triton._replace(prepare=prepare)


def check_activation(
    name: str, activation: str | None, dtype: torch.dtype, is_grouped: bool = False
) -> None:
    if activation in STEPWISE and (is_grouped or dtype.itemsize != 2):
        raise ValueError(
            f"pmpp.{name}: activation {activation!r} is only for dense products in fp16 or bf16"
        )
    if activation is not None and activation not in ACTIVATIONS | STEPWISE:
        raise ValueError(
            f"pmpp.{name}: activation must be None or one of {', '.join(map(repr, ACTIVATIONS))}, "
            f"not {activation!r}"
        )
