"""Computes the mode's mean inside Inductor's loops, so that a norm layer is one kernel.

The mean is a sum of integers, as in `fixed_point_mean` of `ops/reduce/formula.py`. It has the
kernel's bits in whatever order Inductor adds.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from pmpp.compiler import nodes
from pmpp.compiler.arithmetic import FP32, ptx, rounded, widened
from pmpp.compiler.nodes import aten, value
from pmpp.problems.reduce import FIXED_POINT_BITS
from pmpp.torch_private import inductor
from pmpp.torch_private.inductor import Box, Lowering, Value, ops

_INT32 = torch.int32
_MANTISSA_BITS, _INFINITY = 23, 0x7F800000


def lowering(node: Node) -> Lowering | None:
    return _mean if nodes.is_fusible_mean(node) else None


def _mean(node: Node, x: Box, **_: Any) -> Box:
    given, dtype, own = inductor.arguments(node), value(node).dtype, x.get_dtype()
    source, dims = given["x"], nodes.reduced_dims(node)

    def reduced(op: Any, body: Any, dtype: torch.dtype, *others: Box) -> Box:
        terms = inductor.pointwise(lambda x, *rest: body(widened(x, own), *rest), dtype, x, *others)
        return inductor.lowered(op, terms, dims, True)

    # As integers, the bits of positive floats have the floats' order, with NaN last.
    # A square, as in RMSNorm, has no negative extreme, which saves a reduction.
    is_square = source.target is aten.pow.Tensor_Scalar and source.args[1] == 2
    keys = (_magnitude,) if is_square else (_bits, _negated)
    extremes = [reduced(aten.amax.default, key, _INT32) for key in keys]

    def term(x: Value, *extremes: Value) -> Value:
        scale = _power_of_two(ops.sub(_integer(254), _unit(extremes)))
        return ops.to_dtype(ptx("mul.rn", x, scale), torch.int64)

    def finish(total: Value, length: Value, *extremes: Value) -> Value:
        quotient = ptx("div.rn", ops.to_dtype(total, FP32), length)
        finite = ptx("mul.rn", quotient, _power_of_two(_unit(extremes)))
        # Infinities and NaN are the extremes themselves, and infinities of both signs give NaN.
        other = _float(extremes[0]) if is_square else ptx("sub.rn", *map(_float, extremes))
        is_finite = ops.lt(_largest(extremes), _integer(_INFINITY))
        return rounded(ops.where(is_finite, finite, other), dtype)

    total = reduced(aten.sum.dim_IntList, term, torch.int64, *extremes)
    length = math.prod(x.get_size()[dim] for dim in dims)
    mean = inductor.pointwise(finish, dtype, total, length, *extremes)
    return mean if given["keepdim"] else inductor.lowered(aten.squeeze.dims, mean, dims)


def _integer(number: int) -> Value:
    return ops.constant(number, _INT32)


def _bits(x: Value) -> Value:
    return ops.to_dtype_bitcast(x, _INT32, FP32)


def _magnitude(x: Value) -> Value:
    return ops.bitwise_and(_bits(x), _integer(2**31 - 1))


def _negated(x: Value) -> Value:
    return ops.bitwise_xor(_bits(x), _integer(-(2**31)))


def _float(bits: Value) -> Value:
    return ops.to_dtype_bitcast(bits, FP32, _INT32)


def _largest(extremes: tuple[Value, ...]) -> Value:
    """The bits of the largest magnitude."""
    return ops.maximum(*extremes) if len(extremes) > 1 else extremes[0]


def _unit(extremes: tuple[Value, ...]) -> Value:
    """The biased exponent of the fixed-point unit."""
    exponent = ops.bitwise_right_shift(_largest(extremes), _integer(_MANTISSA_BITS))
    return ops.maximum(ops.sub(exponent, _integer(FIXED_POINT_BITS)), _integer(1))


def _power_of_two(biased: Value) -> Value:
    return _float(ops.bitwise_left_shift(biased, _integer(_MANTISSA_BITS)))
