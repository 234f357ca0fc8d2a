"""Joins products that share their input, such as Q, K and V, into one call. No bit changes."""

import collections

from torch.fx import Graph, Node

from pmpp.compiler import nodes
from pmpp.compiler.epilogues import plain_products
from pmpp.compiler.nodes import pmpp
from pmpp.ops.matmul.joined import MAX_PRODUCTS
from pmpp.torch_private import inductor


def join(graph: Graph) -> None:
    groups = collections.defaultdict[object, list[list[Node]]](list)
    for product in plain_products(graph):
        given = inductor.arguments(product)
        if not (given["batch_invariant"] and nodes.runs_on_wgmma(product)):
            continue
        alike = groups[nodes.identity(given["a"]), given["backend"]]
        has_room = alike and len(alike[-1]) < MAX_PRODUCTS
        if has_room and all(nodes.is_ready(given[name], alike[-1][0]) for name in ("b", "bias")):
            alike[-1].append(product)
        else:
            alike.append([product])
    for alike in groups.values():
        for products in alike:
            if len(products) > 1:
                _join(products)


def _join(products: list[Node]) -> None:
    given = [inductor.arguments(each) for each in products]
    absent = [None] * (MAX_PRODUCTS - len(products))
    weights, biases = ([*(each[name] for each in given), *absent] for name in ("b", "bias"))
    op, tensors = pmpp._joined_matmul.default, (given[0]["a"], *weights, *biases)
    joined = inductor.call(products[0], op, *tensors, backend=given[0]["backend"])
    for product, result in zip(products, nodes.results(joined), strict=False):
        nodes.replace(product, result)
