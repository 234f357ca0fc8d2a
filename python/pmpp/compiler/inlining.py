"""Makes `vadd` and `grayscale` part of a neighbour's kernel, with the bits of their own kernels.

An op with no neighbour to fuse with, or with a named back end, stays a call of pmpp's kernel.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from pmpp.compiler import arithmetic, nodes
from pmpp.compiler.arithmetic import FP32, as_stored, ptx, rounded
from pmpp.compiler.nodes import FLOATS, HALVES, aten, pmpp, value
from pmpp.problems.grayscale import luma_for
from pmpp.torch_private import inductor
from pmpp.torch_private.inductor import Box, Lowering, Value, ops

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FUNCTIONAL = {
    pmpp._vadd_into.default: pmpp.vadd.default,
    pmpp._grayscale_into.default: pmpp.grayscale.default,
}


def lowering(node: Node) -> Lowering | None:
    if node.target not in _FUNCTIONAL.values():
        return None
    has_neighbour = _has_fused_producer(node) or nodes.has_fused_consumer(node)
    return _formula(node) if has_neighbour else None


def _has_fused_producer(node: Node) -> bool:
    return any(nodes.is_elementwise(nodes.producer(each)) for each in node.all_input_nodes)


def _formula(node: Node) -> Lowering | None:
    """None where the loop could not keep the kernel's bits."""
    given, result = inductor.arguments(node), value(node)
    dtypes = {result.dtype, *(value(each).dtype for each in _tensors(node))}
    if given["backend"] != "auto" or not nodes.is_on_gpu(result):
        return None
    if node.target is pmpp.grayscale.default:
        return _grayscale if dtypes <= {torch.uint8, *FLOATS} else None
    if result.dtype in FLOATS:
        return _vadd if dtypes <= {torch.bool, *_INTEGERS, *FLOATS} else None
    return _integer_vadd if dtypes <= {*_INTEGERS} and given["alpha"] == 1 else None


def _tensors(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(value(each), torch.Tensor)]


def _is_loaded(operand: Any) -> bool:
    """Whether the loop reads its elements from memory, where they are already rounded."""
    return nodes.producer(operand).op == "placeholder"


def _reader(operand: Any, dtype: torch.dtype) -> Callable[[Value], Value]:
    """Gives an element as the op's kernel would read it, cast to `dtype` and widened to fp32."""
    own = value(operand).dtype
    if not nodes.is_on_gpu(value(operand)):  # As in torch, a 0-dim CPU operand is not cast.
        dtype = FP32
    if _is_loaded(operand) and dtype in (own, FP32):
        return lambda loaded: ops.to_dtype(loaded, FP32)
    return lambda computed: as_stored(computed, own, dtype)


def _vadd(node: Node, a: Box, b: Box, *, alpha: Any = 1, **_: Any) -> Box:
    dtype, fakes = value(node).dtype, [value(each) for each in node.args]
    is_plain = type(alpha) in (int, float) and alpha == 1
    if is_plain and dtype in HALVES and all(nodes.is_on_gpu(x) and x.dtype == dtype for x in fakes):
        return inductor.pointwise(partial(_add_in_16_bits, node), dtype, a, b)
    read_a, read_b = (_reader(each, dtype) for each in node.args)

    def body(a: Value, b: Value, alpha: Value) -> Value:
        return rounded(ptx("fma.rn", read_b(b), alpha, read_a(a)), dtype)

    return inductor.pointwise(body, dtype, a, b, alpha)


def _add_in_16_bits(node: Node, *operands: Value) -> Value:
    """The `mov` keeps a computed operand's last product from being contracted with the sum."""
    a, b = (
        x if _is_loaded(each) else ptx("mov", ops.to_dtype(x, FP32))
        for x, each in zip(operands, node.args, strict=True)
    )
    return arithmetic.packed_sum(a, b, value(node).dtype)


def _integer_vadd(node: Node, a: Box, b: Box, **_: Any) -> Box:
    return inductor.lowered(aten.add.Tensor, a, b)


def _grayscale(node: Node, image: Box, **_: Any) -> Box:
    given, dtype = inductor.arguments(node), value(node).dtype
    own, axis = image.get_dtype(), given["channel_dim"] % len(image.get_size())
    luma = luma_for(own, given["standard"], given["weights"])
    is_grey = nodes.same(value(given["image"]).shape[axis], 1)
    channels = [0] if is_grey else [2, 1, 0] if given["bgr"] else [0, 1, 2]

    def body(*colours: Value) -> Value:
        grey, *others = map(_reader(given["image"], FP32), colours)
        if others:
            grey = ptx("mul.rn", grey, luma.weights[0])
            for colour, weight in zip(others, luma.weights[1:], strict=True):
                grey = ptx("fma.rn", colour, weight, grey)
            if luma.floor_bias is not None:
                grey = ptx("cvt.rmi.f32", ptx("add.rn", grey, luma.floor_bias))
        if dtype.is_floating_point:
            return rounded(grey, dtype)
        # PTX's `max` prefers a number to NaN, which so becomes 0.
        return ops.to_dtype(ptx("cvt.rni.f32", ptx("min", ptx("max", grey, 0), 255)), dtype)

    planes = (inductor.lowered(aten.select.int, image, axis, channel) for channel in channels)
    grey = inductor.pointwise(body, dtype, *planes)
    return inductor.lowered(aten.unsqueeze.default, grey, axis) if given["keepdim"] else grey


def open_out(graph: Graph) -> None:
    """Turns a call with `out=` into the plain call and a copy, if its input can be fused."""
    for node in graph.nodes:
        write = inductor.write_to_out(node)
        if not write or write[0] not in _FUNCTIONAL:
            continue
        op, arguments, out = write
        tensors = [arguments.pop(name) for name in ("a", "b", "image") if name in arguments]
        plain = inductor.call(node, _FUNCTIONAL[op], *tensors, **arguments)
        users = [
            each for each in node.users if each.target is operator.getitem and each.args[1] == 1
        ]
        has_neighbour = _has_fused_producer(plain) or any(map(nodes.has_fused_consumer, users))
        if has_neighbour and _formula(plain) and value(plain).dtype == value(out).dtype:
            copy = inductor.call(node, aten.copy.default, out, plain)
            for user in users:
                nodes.replace(user, copy)
        else:
            graph.erase_node(plain)
