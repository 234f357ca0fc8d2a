"""What an op tells the shared registration about itself."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pmpp.core.card import Card
from pmpp.core.plan import Plan
from pmpp.core.triton import Triton
from pmpp.core.unrouted import unrouted
from pmpp.torch_private.dispatch import no_autocast

if TYPE_CHECKING:
    from pmpp.core.rules import Rules


class Result(NamedTuple):
    """The tensor a call returns. Sizes and strides are symbolic while tracing."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def allocate(result: Result) -> torch.Tensor:
    shape, strides, dtype, device = result
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@dataclass(frozen=True)
class Op:
    """One op. Its functions take the tensors by position and the options by keyword.

    Every tensor and option is always passed, defaults filled in; `backend` never is. Calls share
    a check and a plan if their floats differ only in value: of a float, those two may ask only
    whether it is zero, negative, finite or within fp32's range.
    """

    #: A private op's name starts with an underscore.
    name: str
    #: The schema's positional arguments, all tensors.
    tensors: str
    #: Refuses bad input and says what the call returns. Reads no data, and serves as the fake.
    check: Callable[..., Result | tuple[Result, ...]]
    #: The result in plain, differentiable PyTorch; any strides.
    formula: Callable[..., Any]
    #: `describe(out, *tensors, **options)`: the problem for a checked call with a non-empty `out`.
    describe: Callable[..., Hashable]
    #: The schema's keyword arguments, without `out`. `backend` is added unless it is there.
    options: str = ""
    #: With several results, a tuple stands wherever the result or `out` would.
    results: int = 1
    #: `cuda(problem, card)` plans the CUDA back end's launches. None if there is no such back end.
    cuda: Callable[[Any, Card], Plan] | None = None
    #: The folder below `csrc/kernels/` that has all the kernels of those plans. It is built when
    #: the op is first called.
    kernels: str | None = None
    #: Imports the Triton back end, which `import pmpp` must not. None if there is none.
    triton: Callable[[], Triton] | None = None
    #: A transform for which the op has no rule raises.
    rules: "Rules | None" = None
    #: `write(out, *tensors, **options)` puts the formula's value straight into `out` where a torch
    #: op can, and says whether it did. That avoids a copy.
    write: Callable[..., bool] | None = None
    #: The inputs that `out` may be, element for element.
    in_place: tuple[str, ...] = ()
    #: Whether `out` may have any dtype that torch casts the result to.
    casts_out: bool = False
    #: Whether `describe` reads `is_neg()`; otherwise torch resolves lazy negation with a copy.
    reads_negation: bool = False
    #: Whether the formula gives the kernels' bits, so that "auto" takes it if they cannot run.
    formula_is_exact: bool = False
    #: The cards on which "auto" takes the Triton back end first. It sees no sizes, so that the
    #: choice cannot make a row's bits depend on the batch.
    prefers_triton: Callable[[Card], bool] = lambda card: False

    @property
    def is_public(self) -> bool:
        return not self.name.startswith("_")

    @property
    def has_out(self) -> bool:
        return self.is_public and self.results == 1

    @property
    def arguments(self) -> str:
        """The schema's arguments, up to `out`."""
        backend = "" if "str backend" in self.options else 'str backend="auto"'
        return ", ".join(filter(None, (self.tensors, "*", self.options, backend)))

    @property
    def returns(self) -> str:
        return "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"

    def evaluate(
        self, tensors: Iterable[Any], options: Mapping[str, Any], out: torch.Tensor | None = None
    ) -> Any:
        """The formula's value, which is `out` if it could be written there."""
        # The op has settled its dtypes already; autocast must not change them inside it.
        with no_autocast(), unrouted():
            if out is not None and self.write is not None and self.write(out, *tensors, **options):
                return out
            return self.formula(*tensors, **options)

    def target(self, results: Sequence[Result], out: torch.Tensor | None = None) -> Any:
        """What a kernel writes to: `out` if there is one, else new tensors."""
        return self.pack([*map(allocate, results)]) if out is None else out

    def pack(self, results: Sequence[Any]) -> Any:
        """One entry for each result, in the form that the op returns them."""
        return results[0] if self.results == 1 else tuple(results)

    def unpack(self, results: Any) -> tuple[Any, ...]:
        return (results,) if self.results == 1 else tuple(results)
