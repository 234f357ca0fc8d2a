"""What the random cases need to know of an op."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch


class Trial(NamedTuple):
    #: `draw(draws)`: the fields of a `Case`.
    draw: Callable
    #: `judge(case, result, *inputs)` asserts that the result is right.
    judge: Callable
    #: `values(case, count, dtype)`: the elements of one input, from torch's generator.
    values: Callable
    #: `promises(case, memory, result, device)` checks bits, where `judge` allows some error.
    promises: Callable | None = None
    #: `derive(case, *inputs)` overwrites the inputs that must follow from the others.
    derive: Callable | None = None


def with_specials(case, values, share):
    """Puts infinities, NaN and zeros among `values`, if the case asks for them."""
    if case.values != "special" or not values.is_floating_point():
        return values
    special = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0], dtype=values.dtype)
    drawn = special[torch.randint(5, values.shape)]
    return torch.where(torch.rand(values.shape) < share, drawn, values)


class Bounds(NamedTuple):
    """A result in fp64, and the error that each element may have. An infinite one allows NaN."""

    exact: torch.Tensor
    slack: torch.Tensor

    def check(self, result, dtype):
        """Asserts that each element is the rounding to `dtype` of some value within the bounds."""
        (exact, slack), result = self, result.to(self.exact.device)
        assert (result.shape, result.dtype) == (exact.shape, dtype)
        within = ((exact - slack).to(dtype) <= result) & (result <= (exact + slack).to(dtype))
        wrong = ~(within | (exact.isnan() & result.isnan()) | slack.isinf())
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {at}, "
                f"{result[at].item()!r} should be {exact[at].item()!r} within {slack[at]:.2g}"
            )
