"""Scans a mask once for all the calls of attention that share it. No bit changes."""

import collections
from typing import Any

from torch.fx import Graph, Node

from pmpp.compiler import nodes
from pmpp.compiler.nodes import pmpp, value
from pmpp.torch_private import inductor


def scan_once(graph: Graph) -> None:
    groups = collections.defaultdict[tuple[object, str], list[Node]](list)
    for node in graph.find_nodes(op="call_function", target=pmpp._attention.default):
        given = inductor.arguments(node)
        if nodes.runs_on_wgmma(node) and _takes_extents(given):
            groups[nodes.identity(given["mask"]), given["backend"]].append(node)
    for (_, backend), calls in groups.items():
        if len(calls) == 1:
            continue
        mask = inductor.arguments(calls[0])["mask"]
        extents = inductor.call(calls[0], pmpp._mask_extents.default, mask, backend=backend)
        for node in calls:
            tensors = *node.args[:3], mask, extents
            nodes.replace(node, inductor.call(node, node.target, *tensors, **node.kwargs))


def _takes_extents(given: dict[str, Any]) -> bool:
    """A causal call's extents also depend on its queries, so it cannot share them."""
    k, mask = value(given["k"]), value(given["mask"])
    if mask is None or given["extents"] is not None or given["is_causal"]:
        return False
    return mask.dim() > 0 and nodes.same(mask.shape[-1], k.shape[2])
