"""What the mode needs of the stages before Inductor. `pmpp.compiler` has the rest."""

import functools
from typing import Any

import torch

from pmpp.core.sizes import holds
from pmpp.invariance import state
from pmpp.invariance.routes import DTYPES, Level, route
from pmpp.registration.after_import import after_import

aten = torch.ops.aten


@functools.cache
def guard_graphs() -> None:
    """From now on, a graph runs only in the mode that it was compiled in.

    This waits for the program to import Dynamo, which takes seconds.
    """

    def guard() -> None:
        from pmpp.torch_private.guards import guard_every_graph

        guard_every_graph(state.is_batch_invariant_enabled, "pmpp.batch_invariant")

    after_import("torch._dynamo", guard)


def _is_on_host(operand: Any, x: torch.Tensor) -> bool:
    """Whether this is a scalar that torch's kernel for `x` takes by value, and does not round."""
    if isinstance(operand, torch.Tensor):
        return operand.dim() == 0 and operand.device != x.device and not operand.is_complex()
    return isinstance(operand, torch.SymFloat)


def _widened(op: Any, x: torch.Tensor, other: Any, **options: Any) -> Any:
    """For a CUDA graph, Inductor moves such a scalar to the GPU, where it would be rounded."""
    if x.dtype not in (torch.float16, torch.bfloat16) or not (x.dim() and _is_on_host(other, x)):
        return NotImplemented
    return op(x.float(), other, **options).to(x.dtype)


for _op in aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor:
    route(_op, level=Level.COMPILER)(functools.partial(_widened, _op))


@route(aten.div.Tensor, aten.div.Scalar, level=Level.COMPILER)
def divide(x: torch.Tensor, divisor: Any) -> Any:
    """torch's kernel multiplies by a scalar's reciprocal, which it takes in fp64."""
    if x.dtype not in DTYPES or not x.dim():
        return NotImplemented
    if isinstance(divisor, torch.Tensor):
        return x * divisor.double().reciprocal() if _is_on_host(divisor, x) else NotImplemented
    is_real = isinstance(divisor, int | float | torch.SymInt | torch.SymFloat)
    return x * (1.0 / divisor) if is_real and not holds(divisor == 0) else NotImplemented


@route(aten._fused_rms_norm.default, level=Level.COMPILER)
def rms_norm(x: torch.Tensor, shape: list[int], *others: Any) -> Any:
    """torch 2.11 hands this op garbage in place of a symbolic size, which its kernel refuses."""
    if min(shape) >= 0:
        return NotImplemented
    return aten._fused_rms_norm.default(x, [int(size) for size in x.shape[-len(shape) :]], *others)
