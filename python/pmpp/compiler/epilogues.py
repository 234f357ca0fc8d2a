"""Makes a bias, an activation, a gate, a residual or a cast the epilogue of the product before it.

In the mode the epilogue rounds wherever the separate ops would, and so changes no bit. Outside it,
the epilogue rounds once, as Inductor's own fused code does.
"""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from pmpp.compiler import activations, nodes
from pmpp.compiler.arithmetic import FP32
from pmpp.compiler.nodes import HALVES, aten, pmpp, runs_on_wgmma, same, value
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.ops.matmul.activations import stepwise
from pmpp.torch_private import inductor
from pmpp.torch_private.tracers import is_packaging


def plain_products(graph: Graph) -> list[Node]:
    """Those of rows by a matrix, with no epilogue yet but a bias."""
    found = []
    for node in graph.find_nodes(op="call_function", target=pmpp.matmul.default):
        given = inductor.arguments(node)
        is_plain = all(given[name] is None for name in ("residual", "activation", "out_dtype"))
        has_rows = value(given["a"]).dim() >= 2 and value(given["b"]).dim() == 2
        # Sizes that depend on data cannot be compared, and work on another stream cannot move.
        is_fixed = free_unbacked_symbols(value(node)) or node.meta.get("custom", {}).get("stream")
        if is_plain and has_rows and nodes.is_on_gpu(value(node)) and not is_fixed:
            found.append(node)
    return found


def _fusible_products(graph: Graph) -> list[Node]:
    is_stepwise = is_batch_invariant_enabled()
    return [each for each in plain_products(graph) if not is_stepwise or runs_on_wgmma(each)]


def fuse(graph: Graph) -> None:
    products = _fusible_products(graph)
    by_result = {_result(each): each for each in products}
    for product in products:
        if product.users:
            _fuse_gate(product, by_result)
    for product in _fusible_products(graph):
        _fuse_epilogue(product)


def _result(product: Node) -> Node:
    """The product, or the reshape by which `linear` gives its rows their batch axes back."""
    users = [each for each in product.users if each.op != "output"]
    is_reshaped = len(users) == 1 and users[0].target in nodes.RESHAPES
    if is_reshaped and value(product).dim() == 2 and value(users[0]).dim() >= 2:
        return users[0] if same(value(users[0]).shape[-1], value(product).shape[-1]) else product
    return product


def _like(result: Node, fused: Node, at: Node) -> Node:
    """`fused` in the shape of `result`."""
    if result.target not in nodes.RESHAPES:
        return fused
    return inductor.call(at, aten.reshape.default, fused, result.args[1])


def _is_needed(product: Node, chain: list[Node]) -> bool:
    """Whether anything but `chain` reads the product, as backward does in training."""
    result = _result(product)
    return any(each not in (result, *chain) for each in (*product.users, *result.users))


def _only_user(node: Node, *targets: Any) -> Node | None:
    user = next(iter(node.users), None)
    return user if len(node.users) == 1 and user and user.target in targets else None


def _other_operand(user: Node | None, operand: Node) -> Node | None:
    """The tensor that `user` adds to or multiplies by `operand`, if its result has that layout."""
    if user is None or user.kwargs.get("alpha", 1) != 1:
        return None
    other = user.args[0] if user.args[1] is operand else user.args[1]
    is_tensor = isinstance(other, Node) and other is not operand and nodes.is_on_gpu(value(other))
    return other if is_tensor and nodes.same_layout(value(user), value(operand)) else None  # type: ignore[return-value]


def _named(activation: str | None) -> str | None:
    return stepwise(activation) if is_batch_invariant_enabled() else activation


def _fuse_gate(gate: Node, by_result: dict[Node, Node]) -> None:
    """`activation(a @ gate) * (a @ up)`."""
    result = _result(gate)
    if not (activation := activations.applied_to(result)):
        return
    end = _only_user(activation.chain[-1], aten.mul.Tensor)
    up = by_result.get(_other_operand(end, activation.chain[-1]))  # type: ignore[arg-type]
    if end is None or up is None or up is gate or not up.users or not _can_gate(gate, up):
        return
    given, first = inductor.arguments(gate), min(gate, up)
    tensors = given["a"], given["b"], up.args[1]
    options = {"activation": _named(activation.name), "backend": given["backend"]}
    if _is_needed(gate, activation.chain) or _is_needed(up, [end]):
        call = inductor.call(first, pmpp._gated_matmul_with_sums.default, *tensors, **options)
        fused, *sums = nodes.results(call)
        gate.replace_all_uses_with(sums[0]), up.replace_all_uses_with(sums[1])
        gate.graph.erase_node(gate), gate.graph.erase_node(up)
    else:
        fused = inductor.call(first, pmpp.gated_matmul.default, *tensors, **options)
    nodes.replace(end, _like(result, fused, end))


def _can_gate(gate: Node, up: Node) -> bool:
    """The gated kernel is fast only for 16-bit rows of whole vectors, laid out alike."""
    first, second = inductor.arguments(gate), inductor.arguments(up)
    weights = value(first["b"]), value(second["b"])
    sizes = (*weights[0].shape, *weights[0].stride())
    return (
        nodes.identity(first["a"]) == nodes.identity(second["a"])
        and first["bias"] is second["bias"] is None
        and first["backend"] == second["backend"]
        and weights[0].dtype in HALVES
        and same(sizes, (*weights[1].shape, *weights[1].stride()))
        and sum(same(each % 8, 0) for each in sizes) == 3
        and same(value(_result(gate)).shape, value(_result(up)).shape)
        and all(nodes.is_ready(each["b"], min(gate, up)) for each in (first, second))
    )


def _fuse_epilogue(product: Node) -> None:
    given, result, dtype = inductor.arguments(product), _result(product), value(product).dtype
    a, b, bias, residual = given["a"], given["b"], given["bias"], None
    chain, is_stepwise = [result], is_batch_invariant_enabled()

    add = _only_user(result, aten.add.Tensor)
    addend = _other_operand(add, result)
    is_bias = addend and value(addend).dim() == 1 and value(addend).dtype == dtype
    if add and is_bias and bias is None and not is_stepwise:
        bias, chain = addend, [result, add]
    if activation := activations.applied_to(chain[-1]):
        if is_stepwise and "gelu" in activation.name:
            return None  # torch's long formula costs the epilogue as much as a kernel of its own.
        if _is_needed(product, [*chain, *activation.chain]):
            return _fuse_for_training(product, activation) if len(chain) == 1 else None
        if any(each not in activation.chain for each in chain[-1].users):
            return None
        chain += activation.chain
    add = _only_user(chain[-1], aten.add.Tensor)
    if add and (addend := _other_operand(add, chain[-1])) and _can_add(addend, add, product):
        residual, chain = addend, [*chain, add]
    cast = _only_user(chain[-1], *nodes.CASTS)
    # The mode would round the sum with a residual first, and AOTInductor cannot pass a dtype.
    if cast and value(cast).dtype == FP32 and not ((is_stepwise and residual) or is_packaging()):
        chain.append(cast)

    # If Inductor writes a kernel here anyway, the same steps cost nothing in that one.
    end = chain[-1]
    if end is result or _is_needed(product, chain) or nodes.needs_no_kernel(end):
        return None
    if residual and result is not product and value(residual).dim() > 1:
        if not isinstance(columns := value(b).shape[1], int):
            columns = inductor.call(end, aten.sym_size.int, b, 1)
        residual = inductor.call(end, aten.reshape.default, residual, [-1, columns])
    options = {
        **product.kwargs,
        "activation": _named(activation.name if activation else None),
        "out_dtype": None if value(end).dtype == dtype else FP32,
    }
    fused = inductor.call(end, pmpp.matmul.default, a, b, bias, residual, **options)
    return nodes.replace(end, _like(result, fused, end))


def _can_add(residual: Node, add: Node, product: Node) -> bool:
    """A residual is a vector or has the result's shape, and no loop of Inductor's computes it."""
    tensor = value(residual)
    return (
        tensor.dtype == value(add).dtype
        and (tensor.dtype == value(product).dtype or (tensor.dtype == FP32 and not is_packaging()))
        and (tensor.dim() == 1 or same(tensor.shape, value(add).shape))
        and (len(residual.users) > 1 or not nodes.is_elementwise(nodes.producer(residual)))
    )


def _fuse_for_training(product: Node, activation: activations.Activation) -> None:
    """One kernel writes both the activation's input, which backward needs, and its result."""
    given, result, end = inductor.arguments(product), _result(product), activation.chain[-1]
    can_fuse = given["backend"] == "auto" and given["batch_invariant"]
    if can_fuse and value(product).dtype in HALVES and not nodes.needs_no_kernel(end):
        tensors = given["a"], given["b"], given["bias"]
        options = {"activation": _named(activation.name), "backend": "auto"}
        op = pmpp._matmul_activated.default
        sums, fused = nodes.results(inductor.call(product, op, *tensors, **options))
        nodes.replace(product, sums)
        nodes.replace(end, _like(result, fused, end))
