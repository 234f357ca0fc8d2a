"""Recognises an activation by the function that it computes, however that is spelled.

A graph holds `gelu` as a chain of simpler ops, which differs among versions of torch, and models
write such chains by hand too. So a chain is evaluated at every finite 16-bit value.
"""

import functools
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node, map_arg

from pmpp.compiler import nodes
from pmpp.compiler.nodes import HALVES, aten, value
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.ops.matmul.activations import ACTIVATIONS
from pmpp.torch_private import inductor

_MAX_CHAIN = 16
_TORCH_OPS: dict[Any, str] = {aten.relu.default: "relu", aten.silu.default: "silu"}


class Activation(NamedTuple):
    name: str
    #: The nodes that compute it, in order. Only the last has users outside the chain.
    chain: list[Node]


def applied_to(x: Node) -> Activation | None:
    """In the mode only torch's own op counts, since a chain of several rounds after each."""
    chain: list[Node] = []
    frontier = set(x.users)
    while len(chain) < _MAX_CHAIN:
        ready = [each for each in frontier if _is_function_of(each, [x, *chain], x)]
        if not ready:
            return None
        chain.append(last := min(ready))
        frontier = frontier - {last} | set(last.users)
        is_closed = all(user in chain for each in chain[:-1] for user in each.users)
        if is_closed and value(last).dtype == value(x).dtype and (name := _name(x, chain)):
            return Activation(name, chain)
        if is_batch_invariant_enabled():
            return None
    return None


def _is_function_of(node: Node, known: list[Node], x: Node) -> bool:
    """Whether `node` is computed from `known` and constants, in no less precision than `x` has."""
    is_pure = nodes.is_pointwise(node) and not node.is_impure()
    dtypes = (value(x).dtype, torch.float32, torch.float64, torch.bool)
    has_known_inputs = all(each in known for each in node.all_input_nodes)
    return is_pure and has_known_inputs and getattr(value(node), "dtype", None) in dtypes


def _name(x: Node, chain: list[Node]) -> str | None:
    if is_batch_invariant_enabled():
        if chain[0].target is aten.gelu.default:
            return "gelu_tanh" if inductor.arguments(chain[0])["approximate"] == "tanh" else "gelu"
        return _TORCH_OPS.get(chain[0].target)
    with inductor.unset_fake_temporarily():
        inputs, expected = _samples()
        values = {x: inputs}
        for node in chain:
            args, kwargs = cast(Any, map_arg((node.args, node.kwargs), values.__getitem__))
            is_widening = node.target in nodes.CASTS and value(node).is_floating_point()
            function: Any = node.target
            values[node] = args[0].double() if is_widening else function(*args, **kwargs)
        # The tolerance allows for constants that are written with a few digits.
        matches = functools.partial(torch.allclose, values[chain[-1]], rtol=1e-6, atol=1e-7)
        return next((name for name, each in expected.items() if matches(each)), None)


@functools.cache
def _samples() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cpu")
    x = torch.cat([bits.view(dtype).double() for dtype in HALVES])
    x = x[x.isfinite()]
    return x, {name: function(x) for name, function in ACTIVATIONS.items()}
