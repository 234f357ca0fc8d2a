"""Up to three products of one input, such as Q, K and V. Each has the bits that it has alone.

Only the compiler calls this op, after autograd. An absent product gives an empty result.
"""

from collections.abc import Iterator
from typing import Any

import torch

from pmpp.core.card import Card
from pmpp.core.op import Op, Result
from pmpp.core.plan import RESULTS, Plan
from pmpp.core.triton import Kernel, Triton
from pmpp.gemm import select
from pmpp.gemm.product import Product, View, products
from pmpp.ops.matmul import op as matmul
from pmpp.problems.matmul import MatmulProblem, describe

MAX_PRODUCTS = 3
_PLAIN: dict[str, Any] = {"activation": None, "out_dtype": None, "batch_invariant": True}
#: None for a product with an empty result.
_Problems = tuple[MatmulProblem | None, ...]


def _calls(a: torch.Tensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    """The tensors of each product, as `matmul` takes them."""
    for b, bias in zip(others[:MAX_PRODUCTS], others[MAX_PRODUCTS:], strict=True):
        yield a, b, bias, None


def _check(*tensors: Any) -> tuple[Any, ...]:
    absent = Result((0,), (1,), tensors[0].dtype, tensors[0].device)
    return tuple(absent if x[1] is None else matmul.check(*x, **_PLAIN) for x in _calls(*tensors))


def _formula(*tensors: Any) -> tuple[torch.Tensor, ...]:
    formula, a = matmul.OP.formula, tensors[0]
    return tuple(
        a.new_empty(0) if x[1] is None else formula(*x, **_PLAIN) for x in _calls(*tensors)
    )


def _describe(results: tuple[torch.Tensor, ...], *tensors: Any) -> _Problems:
    pairs = zip(results, _calls(*tensors), strict=True)
    return tuple(describe(out, *x, **_PLAIN) if out.numel() else None for out, x in pairs)


def parts(problems: _Problems) -> Iterator[Product]:
    """The products, with their buffers named as this op names them."""

    def named(view: View, index: int) -> View:
        name = view.buffer.name
        name = {"a": "a", "out": RESULTS[index]}.get(name, f"{name}{index}")
        return view._replace(buffer=view.buffer._replace(name=name))

    for index, problem in enumerate(problems):
        for each in products(problem) if problem else ():
            a, b, out = (named(view, index) for view in (each.a, each.b, each.out))
            yield each._replace(a=a, b=b, out=out, bias=each.bias and named(each.bias, index))


def _plan(problems: _Problems, card: Card) -> Plan:
    return select.plan_joined([*parts(problems)], card)


def _prepare(problems: _Problems, card: Card) -> Kernel:
    from pmpp.triton_ops.matmul import prepare

    kernels = [prepare(problem, card) if problem else None for problem in problems]

    def launch(results: tuple[torch.Tensor, ...], *tensors: Any) -> None:
        for kernel, out, call in zip(kernels, results, _calls(*tensors), strict=True):
            if kernel:
                kernel(out, *call)

    return launch


OP = Op(
    name="_joined_matmul",
    tensors=(
        "Tensor a, Tensor b0, Tensor b1, Tensor? b2, Tensor? bias0, Tensor? bias1, Tensor? bias2"
    ),
    results=MAX_PRODUCTS,
    check=_check,
    formula=_formula,
    describe=_describe,
    cuda=_plan,
    kernels="gemm",
    triton=lambda: Triton(_prepare),
    prefers_triton=matmul.OP.prefers_triton,
)
