"""Recognises a decode step: a graph whose products have so few rows that they only stream weights.

Inductor's kernels between those take a microsecond or two each, nearly all of it latency, and DRAM
is idle meanwhile. `torch_private/codegen.py` shortens these gaps.
"""

import math

from torch.fx import Graph

from pmpp.compiler import nodes
from pmpp.compiler.nodes import pmpp, value
from pmpp.torch_private import inductor

#: With more rows than about this, the tensor cores and not DRAM set a product's time.
MAX_ROWS = 256
_PRODUCTS = (pmpp.matmul.default, pmpp.gated_matmul.default, pmpp._joined_matmul.default)


def is_decode_step(graph: Graph) -> bool:
    products = [node for node in graph.nodes if node.target in _PRODUCTS]
    rows = [inductor.hint(math.prod(value(each.args[0]).shape[:-1])) for each in products]
    has_few_rows = all(each is not None and each <= MAX_ROWS for each in rows)
    return has_few_rows and any(map(nodes.runs_on_wgmma, products))
