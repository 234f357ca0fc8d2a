"""A product with an activation, for training: one kernel writes the activation's input and result.

Backward needs that input, and torch's own activation would take another pass over it. The sum is
rounded before it is activated, as in torch.
"""

from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.op import Op, Result
from pmpp.core.plan import Plan
from pmpp.core.rules import Rules, Tensors
from pmpp.core.triton import Kernel, Triton
from pmpp.gemm import select
from pmpp.ops.matmul import derivatives, rules
from pmpp.ops.matmul import op as matmul
from pmpp.ops.matmul.activations import activate
from pmpp.problems.matmul import MatmulProblem

_Pair = tuple[torch.Tensor, torch.Tensor]
_FIXED: dict[str, Any] = {"residual": None, "out_dtype": None, "batch_invariant": True}


def _check(*tensors: Any, activation: str) -> tuple[Result, Result]:
    result = matmul.OP.check(*tensors, activation=activation, **_FIXED)
    assert isinstance(result, Result)
    return result, result


def _formula(*tensors: Any, activation: str) -> _Pair:
    preactivation = matmul.OP.formula(*tensors, activation=None, **_FIXED)
    return preactivation, activate(preactivation, activation, preactivation.dtype)


def _describe(out: _Pair, *tensors: Any, activation: str) -> Any:
    return matmul.OP.describe(out[0], *tensors, activation=activation, **_FIXED)


def _plan(problem: MatmulProblem, card: Card) -> Plan:
    if card.arch != 90 or problem.k == 0:
        raise Unsupported("only Hopper's product kernel writes two results")
    return select.plan(problem, card, stores_aux=True)


def _prepare(problem: MatmulProblem, card: Card) -> Kernel:
    """For a process with no CUDA back end: the Triton product, and then torch's activation."""

    def launch(out: _Pair, *tensors: torch.Tensor | None, activation: str) -> None:
        with torch.no_grad():
            torch.ops.pmpp.matmul.out(*tensors, backend="triton", out=out[0])
            out[1].set_(activate(out[0], activation, out[0].dtype))  # type: ignore[call-overload]

    return launch


def _save(ctx: Any, call: Call, results: _Pair) -> None:
    ctx.activation = call.options["activation"]
    tensors, options = {**call.tensors, "residual": None}, {**call.options, **_FIXED}
    derivatives.save(ctx, Call(matmul.OP, tensors, options, call.backend), results[1], results[0])


def _backward(ctx: Any, total: torch.Tensor | None, grad: torch.Tensor | None) -> Tensors:
    """The pre-activation has a gradient of its own only in a second derivative."""
    a, b, preactivation = ctx.saved_tensors
    if grad is not None:
        inner = derivatives.times_slope(
            ctx.activation, grad, preactivation, torch.is_grad_enabled()
        )
        total = inner if total is None else total + inner
    assert total is not None
    return derivatives.linear_backward(ctx, a, b, total)


OP = Op(
    name="_matmul_activated",
    tensors="Tensor a, Tensor b, Tensor? bias",
    options="str activation, str backend",
    results=2,
    check=_check,
    formula=_formula,
    describe=_describe,
    cuda=_plan,
    kernels="gemm",
    triton=lambda: Triton(_prepare),
    rules=Rules(_save, _backward, flops=rules.flops),
    prefers_triton=matmul.OP.prefers_triton,
)
