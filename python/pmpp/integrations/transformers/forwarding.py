"""Generates code that can replace a function's own, and passes its arguments on to another."""

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

#: Generated code sees only the globals of the function that receives it, so it imports this list.
TARGETS: list[Callable[..., Any]] = []

_SOURCE = """
def enclose({cells}):
    def forward{parameters}:
        {declare_cells}
        from {module} import TARGETS as _pmpp_targets
        return _pmpp_targets[{index}]({arguments})
    return forward
"""


def forwarding_code(function: FunctionType, target: Callable[..., Any]) -> CodeType:
    """Code for `function.__code__` that calls `target`.

    Python requires it to have the same free variables as the old code, and Dynamo the same
    parameters, so it cannot be written out in advance.
    """
    signature = inspect.signature(function)
    parameters = [inspect.Parameter(name, each.kind) for name, each in signature.parameters.items()]
    arguments = [f"{x}={x}" if x.kind is x.KEYWORD_ONLY else str(x) for x in parameters]
    cells = function.__code__.co_freevars
    TARGETS.append(target)
    source = _SOURCE.format(
        cells=", ".join(cells),
        parameters=inspect.Signature(parameters),
        declare_cells=f"nonlocal {', '.join(cells)}" if cells else "",
        module=__name__,
        index=len(TARGETS) - 1,
        arguments=", ".join(arguments),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<pmpp.batch_invariant>", "exec"), namespace)
    return namespace["enclose"](*cells).__code__
