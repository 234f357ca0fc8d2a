"""Questions about the nodes of a graph that Inductor is about to lower, and their replacement."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from pmpp.core.card import card_of
from pmpp.core.sizes import holds
from pmpp.problems.reduce import MAX_FIXED_POINT_MEAN
from pmpp.torch_private import inductor
from pmpp.torch_private.dispatch import Overload

aten, prims, pmpp = torch.ops.aten, torch.ops.prims, torch.ops.pmpp

#: The type of device whose graphs are rewritten. Tests choose the CPU.
DEVICE_TYPE = "cuda"

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
CASTS = (prims.convert_element_type.default, aten._to_copy.default)
RESHAPES = (aten.reshape.default, aten.view.default)

#: Besides pointwise ops, these become part of the loop that computes their input.
_FUSED_CONSUMERS = {
    *(aten.sum, aten.mean, aten.var, aten.var_mean, aten.prod, aten.any),
    *(aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.copy, aten.cat),
    prims.prepare_softmax_online,
}


def value(node: Any) -> Any:
    """The fake tensor or symbol that a node stands for. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_on_gpu(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.device.type == DEVICE_TYPE


def runs_on_wgmma(call: Node) -> bool:
    """Whether a product takes the CUDA kernels for 16 bits on Hopper.

    Only those join products, or round an epilogue step by step.
    """
    x, backend = value(call.args[0]), inductor.arguments(call)["backend"]
    is_on_hopper = is_on_gpu(x) and card_of(x.device).arch == 90
    return is_on_hopper and x.dtype in HALVES and backend in ("auto", "cuda")


def same(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are known to be equal. Asking adds no guard."""
    return statically_known_true(sym_eq(first, second))


def is_view(node: Node) -> bool:
    return isinstance(node.target, Overload) and node.target.is_view


def is_pointwise(node: Node) -> bool:
    is_tagged = isinstance(node.target, Overload) and torch.Tag.pointwise in node.target.tags
    return is_tagged or node.target in CASTS


def consumers(node: Node) -> Iterator[Node]:
    """The nodes that read `node`'s elements, directly or through views."""
    for user in node.users:
        yield from consumers(user) if is_view(user) else [user]


def producer(node: Node) -> Node:
    """The node whose elements `node` is, or is a view of."""
    return producer(node.all_input_nodes[0]) if is_view(node) else node


def is_elementwise(node: Node) -> bool:
    """Whether Inductor can compute each element inside the loop of a consumer."""
    is_ours = node.target in (pmpp.vadd.default, pmpp.grayscale.default)
    is_fusible = is_pointwise(node) or (is_ours and inductor.arguments(node)["backend"] == "auto")
    return is_fusible and is_on_gpu(value(node))


def is_fusible_mean(node: Node) -> bool:
    """Whether this is a mean of the mode's that is summed in fixed point, and so in any order."""
    if node.target is not pmpp._reduce.default:
        return False
    given, x = inductor.arguments(node), value(node.args[0])
    is_mean = (given["kind"], given["backend"]) == ("mean", "auto") and is_on_gpu(x)
    return is_mean and holds(
        math.prod(x.shape[dim] for dim in reduced_dims(node)) <= MAX_FIXED_POINT_MEAN
    )


def reduced_dims(node: Node) -> list[int]:
    """The axes that a call of `pmpp._reduce` reduces."""
    given = inductor.arguments(node)
    return list(range(given["dim"], given["dim"] + given["axes"]))


def _fuses_its_input(node: Node) -> bool:
    is_listed = getattr(node.target, "overloadpacket", None) in _FUSED_CONSUMERS
    return is_listed or is_elementwise(node) or is_fusible_mean(node)


def has_fused_consumer(node: Node) -> bool:
    return any(map(_fuses_its_input, consumers(node)))


def needs_no_kernel(node: Node) -> bool:
    """Whether an elementwise `node` would be computed only inside the kernels of its consumers."""
    readers = [each for each in consumers(node) if each.op != "output"]
    return bool(readers) and all(map(_fuses_its_input, readers))


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one may stand for the other, even as the input of `as_strided`."""
    axes = zip(first.shape, first.stride(), second.stride(), strict=False)
    return same(first.shape, second.shape) and all(same(n, 1) or same(a, b) for n, a, b in axes)


def identity(node: Node) -> object:
    """Equal for nodes that are the same views and casts of one tensor."""
    if not (is_view(node) or node.target in CASTS):
        return node
    return node.target, identity(node.all_input_nodes[0]), str(node.args[1:]), str(node.kwargs)


def is_ready(node: Node | None, at: Node) -> bool:
    """Whether `node` could be computed before `at`, being only views and casts of what is."""
    if node is None or node < at:
        return True
    can_move = is_view(node) or node.target in CASTS
    return can_move and all(is_ready(each, at) for each in node.all_input_nodes)


def replace(old: Node, new: Node) -> None:
    """Gives `old`'s users `new`, and erases what only `old` needed."""
    old.replace_all_uses_with(new)
    unused = [old]
    while unused:
        node = unused.pop()
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        unused += (each for each in inputs if not (each.users or each.is_impure()))


def results(node: Node) -> list[Node]:
    """A node for each result of an op that has several."""
    count = len(value(node))
    return [inductor.call(node.next, operator.getitem, node, index) for index in range(count)]
