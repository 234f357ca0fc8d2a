"""A backward graph in the mode. It must be the same on every run, but may follow the batch."""

from torch.fx import Graph

from pmpp.compiler import nodes
from pmpp.compiler.nodes import aten, pmpp, value
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.torch_private import inductor

_MARK = "pmpp_traced_in_mode"


def release_sums(graph: Graph) -> None:
    """Gives its sums back to Inductor, which then makes a norm's backward one kernel, not four."""
    for node in graph.find_nodes(op="call_function", target=pmpp._reduce.default):
        given = inductor.arguments(node)
        is_sum = (given["kind"], given["backend"]) == ("sum", "auto")
        if is_sum and inductor.is_from_backward(node) and nodes.is_on_gpu(value(node)):
            arguments = given["x"], nodes.reduced_dims(node), given["keepdim"]
            total = inductor.call(node, aten.sum.dim_IntList, *arguments, dtype=value(node).dtype)
            total.meta |= {_MARK: True, "partitioner_tag": node.meta["partitioner_tag"]}
            nodes.replace(node, total)


def is_backward_in_mode(graph: Graph) -> bool:
    """The mark tells of one that is compiled after the mode has ended."""
    backward = [node for node in graph.nodes if inductor.is_from_backward(node)]
    return any(is_batch_invariant_enabled() or _MARK in node.meta for node in backward)
