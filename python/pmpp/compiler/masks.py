"""Scans a mask once for all the calls of attention that share it. No bit changes."""

import collections
from typing import Any

from torch.fx import Graph, Node

from pmpp.compiler import nodes
from pmpp.compiler.nodes import pmpp, value
from pmpp.problems.attention import Band
from pmpp.torch_private import inductor

_BAND = ("is_causal", "lower_right", "window_left", "window_right")


def scan_once(graph: Graph) -> None:
    groups = collections.defaultdict[tuple[object, ...], list[Node]](list)
    for node in graph.find_nodes(op="call_function", target=pmpp._attention.default):
        given = inductor.arguments(node)
        if nodes.is_on_gpu(value(given["q"])) and _takes_extents(given):
            used = given["seqused_k"] and nodes.identity(given["seqused_k"])
            options = (given[name] for name in (*_BAND, "backend"))
            groups[(nodes.identity(given["mask"]), used, *options)].append(node)
    for calls in groups.values():
        if len(calls) == 1:
            continue
        given = inductor.arguments(calls[0])
        scanned = given["mask"], given["seqused_k"]
        settings = {name: given[name] for name in (*_BAND, "backend")}
        extents = inductor.call(calls[0], pmpp._mask_extents.default, *scanned, **settings)
        for node in calls:
            tensors = *node.args[:3], given["mask"], extents, *node.args[5:]
            nodes.replace(node, inductor.call(node, node.target, *tensors, **node.kwargs))


def _takes_extents(given: dict[str, Any]) -> bool:
    """The scan learns the number of keys from the mask, and for a band that of queries too."""
    q, k, mask = value(given["q"]), value(given["k"]), value(given["mask"])
    if mask is None or given["extents"] is not None or mask.dim() == 0:
        return False
    if Band.of(*(given[name] for name in _BAND)).has_bound:
        return nodes.same((1, *mask.shape)[-2:], (q.shape[2], k.shape[2]))
    return nodes.same(mask.shape[-1], k.shape[2])
