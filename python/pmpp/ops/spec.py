"""What an op tells the shared registration about itself."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pmpp.problems.card import Card


class Result(NamedTuple):
    """The tensor a call returns. Sizes and strides are symbolic while tracing."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Op:
    """One op. Its functions take the tensors by position and the options by keyword.

    Every tensor and option is always passed, defaults filled in; `backend` never is.
    """

    name: str
    #: The schema's positional arguments, all tensors.
    tensors: str
    #: The schema's keyword arguments, without `backend` and `out`.
    options: str
    #: Refuses bad input and says what the call returns. Reads no data, and serves as the fake.
    check: Callable[..., Result]
    #: The result in plain, differentiable PyTorch; any strides.
    formula: Callable[..., torch.Tensor]
    #: `describe(out, *tensors, **options)`: the problem for a checked call with a non-empty `out`.
    describe: Callable[..., Hashable]
    #: The inputs that `out` may be, element for element.
    in_place: tuple[str, ...] = ()
    #: Whether `out` may have any dtype that torch casts the result to.
    casts_out: bool = False
    #: Whether `describe` reads `is_neg()`; otherwise torch resolves lazy negation with a copy.
    reads_negation: bool = False
    #: The cards on which "auto" takes the Triton back end first. It sees no sizes, so that the
    #: choice cannot make a row's bits depend on the batch.
    prefers_triton: Callable[[Card], bool] = lambda card: False
