"""Joins Inductor's pipeline, and builds its loop-level IR. Importing this imports Inductor.

Its public hooks are settings that hold one pass each, and those belong to the user.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch._inductor import codecache, compile_fx, decomposition, ir, lowering
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.virtualized import V, ops
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves as leaves

from pmpp.torch_private.dispatch import Overload

__all__ = ["leaves", "ops", "stable_topological_sort", "unset_fake_temporarily"]

#: A tensor in the IR, and one element of it inside a loop body.
Box = Any
Value = Any
#: Takes a node and then its arguments, with a `Box` for each tensor, and returns the result's.
Lowering = Callable[..., Any]


def add_pass(rewrite: Callable[[Graph], None]) -> None:
    """`rewrite` runs after all of the user's passes, while the graph is still functional."""
    reinplace = post_grad.reinplace_inplaceable_ops

    def rewrite_and_reinplace(updater: Any, graph: Graph, **options: Any) -> None:
        rewrite(graph)
        reinplace(updater, graph, **options)

    post_grad.reinplace_inplaceable_ops = rewrite_and_reinplace  # type: ignore[assignment]


def add_lowerings(choose: Callable[[Node], Lowering | None]) -> None:
    """`choose` is asked for each node of an op. None leaves that node to Inductor."""
    lower = GraphLowering.call_function

    def lower_or_leave(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
        node = graph.current_node
        if isinstance(target, Overload) and target is node.target and (chosen := choose(node)):
            return chosen(node, *args, **kwargs)
        return lower(graph, target, args, kwargs)

    GraphLowering.call_function = lower_or_leave  # type: ignore[assignment]


def add_to_cache_keys(read: Callable[[], Hashable]) -> None:
    """The key of each graph on disk also holds what `read()` gives as the graph is compiled."""
    describe = codecache.FxGraphHashDetails.__init__

    def describe_more(details: Any, *args: Any, **kwargs: Any) -> None:
        describe(details, *args, **kwargs)
        details.pmpp = read()

    codecache.FxGraphHashDetails.__init__ = describe_more  # type: ignore[assignment]


def keep_whole(applies: Callable[[], bool], keeps: Callable[[Overload, Any, Any], bool]) -> None:
    """While `applies()`, a call for which `keeps(op, args, kwargs)` holds is not decomposed."""
    # Newer versions pickle this into a graph's key, so it may hold no local function.
    select = functools.partial(_decompositions, compile_fx.select_decomp_table, applies, keeps)
    compile_fx.select_decomp_table = select


def _decompositions(select: Any, applies: Any, keeps: Any) -> dict[Any, Callable[..., Any]]:
    def decompose(op: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if keeps(op, args, kwargs) else function(*args, **kwargs)

    if not applies():
        return select()
    return {op: functools.partial(decompose, op, each) for op, each in select().items()}


def expects_decomposed(op: Overload) -> bool:
    """Whether Inductor can lower `op` only through its decomposition."""
    return op in decomposition.decompositions and op not in lowering.lowerings


def always_falls_back(op: Overload) -> bool:
    """Whether Inductor calls the eager kernel of `op` anyway."""
    return getattr(lowering.lowerings.get(op), "_is_fallback_handler", False)


def is_from_backward(node: Node) -> bool:
    """False for the forward's nodes, also where backward recomputes them."""
    return "backward" in node.meta.get("partitioner_tag", "")


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    schema: Any = node.target._schema  # type: ignore[union-attr]
    defaults = {each.name: each.default_value for each in schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def hint(size: int | torch.SymInt) -> int | None:
    """The value that a size had when it was traced. None if it depends on data."""
    return size if isinstance(size, int) else cast("int | None", size.node.hint)


def mutates(op: Overload) -> bool:
    return op._schema.is_mutable


def call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node, which carries the fake inputs and result that later stages read."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    inputs: Any = torch.fx.map_arg((args, kwargs), lambda each: each.meta["val"])
    with V.fake_mode:
        node.meta.update(val=op(*inputs[0], **inputs[1]), eager_input_vals=inputs)
    node.meta.update(
        {key: before.meta[key] for key in ("custom", "stack_trace") if key in before.meta}
    )
    return node


def eager_kernel(node: Node, *args: Any, **kwargs: Any) -> Any:
    """A lowering that calls the op's own kernel, on inputs that have their eager layouts."""
    fakes = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    args, kwargs = lowering.constrain_to_fake_tensor((args, kwargs), fakes)
    op: Any = node.target
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def accumulates_at_indices(node: Node) -> bool:
    """Whether this is a form of `index_put` that Inductor would write with atomics."""
    op: Any = node.target
    return op._opname.strip("_").endswith("index_put") and bool(arguments(node).get("accumulate"))


def sorted_index_put(node: Node, x: Box, indices: Any, values: Box, *_: Any, **__: Any) -> Box:
    """A lowering of those to torch's own kernel, which sorts the indices."""
    target = x if mutates(node.target) else lowering.clone(x)  # type: ignore[arg-type]
    values = lowering.to_dtype(lowering.to_device(values, x.get_device()), x.get_dtype())
    return lowering.index_put_fallback(target, indices, values, True)


def pointwise(body: Callable[..., Value], dtype: torch.dtype, *operands: Any) -> Box:
    """`body` of each element of the operands, broadcast. A number among them is taken in fp32."""
    devices: list[Any] = [each.get_device() for each in operands if isinstance(each, ir.IRNode)]
    device = next((each for each in devices if each.type != "cpu"), devices[0])
    boxes = lowering.broadcast_tensors(
        *(
            x
            if isinstance(x, ir.IRNode)
            else lowering.full([], x, dtype=torch.float32, device=device)
            for x in operands
        )
    )
    loaders = [each.make_loader() for each in boxes]
    return ir.Pointwise.create(
        device=device,
        dtype=dtype,
        inner_fn=lambda index: body(*(load(index) for load in loaders)),
        ranges=boxes[0].get_size(),
    )


def lowered(op: Any, *args: Any, **kwargs: Any) -> Box:
    """Inductor's own lowering of `op`."""
    return lowering.lowerings[op](*args, **kwargs)


def write_to_out(node: Node) -> tuple[Overload, dict[str, Any], Node] | None:
    """If `node` is the functional form of an op that writes all of `out`: the op, its other
    arguments, and `out`. The second item of its result is then the new value of `out`.
    """
    if node.target is not torch.ops.higher_order.auto_functionalized_v2:
        return None
    hidden = {name for name in node.kwargs if name.startswith("_")}
    if hidden != {"_out_base_index", "_all_bases"}:  # A view of its base would add more.
        return None
    op, (out,) = cast(Any, (node.args[0], node.kwargs["_all_bases"]))
    return op, {name: each for name, each in node.kwargs.items() if name not in hidden}, out
