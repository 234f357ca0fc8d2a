"""Removes copies that the kernel after them does not need. No bit changes."""

from torch.fx import Graph, Node

from pmpp.compiler import nodes
from pmpp.compiler.arithmetic import FP32
from pmpp.compiler.nodes import aten, pmpp, prims, value
from pmpp.torch_private import inductor


def share_key_heads(graph: Graph) -> None:
    """Gives attention the keys and values from before they were repeated for each query head."""
    for node in graph.find_nodes(op="call_function", target=pmpp._attention.default):
        q, k, v, *mask = node.args
        keys, values = _before_repeat(k), _before_repeat(v)
        if keys and values and nodes.same(value(keys).shape[:3], value(values).shape[:3]):
            k, v = (inductor.call(node, aten.select.int, each, 2, 0) for each in (keys, values))
            shared = inductor.call(node, node.target, q, k, v, *mask, **node.kwargs)
            # In fp32, the layout of the result follows the number of key heads.
            if nodes.same_layout(value(shared)[0], value(node)[0]):
                nodes.replace(node, shared)
            else:
                graph.erase_node(shared)


def _before_repeat(node: Node) -> Node | None:
    """The view of shape (batch, key heads, group, keys, head size) that `node` is a copy of."""
    if node.target not in nodes.RESHAPES:
        return None
    source = node.all_input_nodes[0]
    source = source.all_input_nodes[0] if source.target is aten.clone.default else source
    if value(source).dim() != 5 or not nodes.same(value(source).stride(2), 0):
        return None
    batch, key_heads, group, *others = value(source).shape
    return source if nodes.same(value(node).shape, (batch, key_heads * group, *others)) else None


def skip_widening(graph: Graph) -> None:
    """A reduction's kernel widens its input to fp32 itself, as for the log-softmax of a loss."""
    for node in graph.find_nodes(op="call_function", target=pmpp._reduce.default):
        reshapes, x = [], node.args[0]
        while x.target in nodes.RESHAPES:
            reshapes.append(x)
            x = x.args[0]
        is_cast = x.target is prims.convert_element_type.default and value(x).dtype == FP32
        if is_cast and value(x := x.args[0]).dtype in nodes.HALVES:
            for reshape in reversed(reshapes):
                x = inductor.call(node, aten.reshape.default, x, reshape.args[1])
            options = {**node.kwargs, "widen": True}
            nodes.replace(node, inductor.call(node, node.target, x, **options))
