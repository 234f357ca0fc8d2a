"""In the mode, gives each op of a compiled forward the bits that it has eagerly.

An op is treated in one of three ways. One that only moves or selects values is left to Inductor.
Common arithmetic is spelled out as torch's CUDA kernel does it, and still fuses. Any other op runs
that kernel itself, so an op that is not listed here is slower but right.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import Node

from pmpp.compiler import nodes
from pmpp.compiler.arithmetic import FP32, as_stored, ptx, rounded, widened
from pmpp.compiler.nodes import FLOATS, HALVES, aten, prims, value
from pmpp.invariance.state import is_batch_invariant_enabled
from pmpp.invariance.warning import warn_once
from pmpp.torch_private import inductor
from pmpp.torch_private.checkpoints import is_in_backward
from pmpp.torch_private.dispatch import Overload
from pmpp.torch_private.inductor import Box, Lowering, Value, ops

#: These only create, move or select values. The last two do so unless they accumulate.
_EXACT = {
    *(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty),
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full_like, aten.new_full, aten.fill, aten.zero, aten.masked_fill, aten.index_fill),
    *(aten.clone, aten.lift_fresh_copy, aten._unsafe_view, aten.unsafe_split, aten.repeat),
    *(aten.cat, aten.stack, aten.flip, aten.roll, aten.tril, aten.triu),
    *(aten.embedding, aten.gather, aten.index, aten._unsafe_index, aten.index_select),
    *(aten.index_copy, aten.select_scatter, aten.slice_scatter, aten.as_strided_scatter),
    *(aten.abs, aten.clamp, aten.amax, aten.amin, aten.max, aten.min),
    *(aten.index_put, aten.scatter),
}
#: So do these, but a number or a wider operand of theirs has yet to be rounded.
_EXACT_IF_ROUNDED = {aten.full, aten.scalar_tensor, aten.constant_pad_nd, aten.copy, aten.where}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def _add(a: Value, b: Value, alpha: Value) -> Value:
    return ptx("fma.rn", b, alpha, a)


def _subtract(a: Value, b: Value, alpha: Value) -> Value:
    return ptx("fma.rn", b, ptx("neg", alpha), a)


def _multiply(*factors: Value | float) -> Value:
    return functools.reduce(functools.partial(ptx, "mul.rn"), factors)


def _one_plus_exp_of_minus(x: Value) -> Value:
    return ptx("add.rn", 1, ops.exp(ptx("neg", x)))


def _tanh(x: Value) -> Value:
    """Triton's flushes a subnormal to zero, and is otherwise CUDA's, as is its `exp`."""
    return ops.where(ops.lt(ptx("abs", x), ops.constant(2.0**-100, FP32)), x, ops.tanh(x))


def _gelu_tanh(x: Value) -> Value:
    inner = _multiply(math.sqrt(2 / math.pi), ptx("fma.rn", 0.044715, _multiply(x, x, x), x))
    return _multiply(0.5, x, ptx("add.rn", 1, _tanh(inner)))


#: Each takes its op's operands in fp32, and then `alpha` if the op has one.
_FORMULAS: dict[Any, Callable[..., Value]] = {
    aten.add: _add,
    aten.sub: _subtract,
    aten.rsub: lambda a, b, alpha: _subtract(b, a, alpha),
    aten.mul: _multiply,
    aten.div: functools.partial(ptx, "div.rn"),
    aten.reciprocal: functools.partial(ptx, "rcp.rn"),
    aten.sqrt: functools.partial(ptx, "sqrt.rn"),
    aten.rsqrt: functools.partial(ptx, "rsqrt.approx"),
    # Inductor's own forms of these can give a zero the other sign.
    aten.neg: functools.partial(ptx, "neg"),
    aten.relu: lambda x: ptx("max.NaN", x, 0),
    **dict.fromkeys((aten.maximum, aten.clamp_min), functools.partial(ptx, "max.NaN")),
    **dict.fromkeys((aten.minimum, aten.clamp_max), functools.partial(ptx, "min.NaN")),
    aten.tanh: _tanh,
    aten.sigmoid: lambda x: ptx("rcp.rn", _one_plus_exp_of_minus(x)),
    aten.silu: lambda x: ptx("div.rn", x, _one_plus_exp_of_minus(x)),
}


def _power(exponent: object, dtype: torch.dtype) -> Callable[..., Value] | None:
    """torch multiplies in the tensor's own dtype, so a cube is rounded twice."""
    formulas: dict[object, Callable[..., Value]] = {
        2: lambda x: _multiply(x, x),
        3: lambda x: _multiply(rounded(_multiply(x, x), dtype), x),
        0.5: _FORMULAS[aten.sqrt],
        -0.5: _FORMULAS[aten.rsqrt],
        -1: _FORMULAS[aten.reciprocal],
    }
    return formulas.get(exponent) if isinstance(exponent, int | float) else None


def _is_float_on_gpu(tensor: Any) -> bool:
    return nodes.is_on_gpu(tensor) and tensor.is_floating_point()


def _is_functional(op: Any) -> bool:
    is_torchs = isinstance(op, Overload) and op.namespace == "aten"
    return is_torchs and not (op.is_view or inductor.mutates(op))


def keeps_whole(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call is spared Inductor's decomposition, whose arithmetic is not the kernel's.

    A 0-dim call is not. It may be in a function, such as `score_mod`, that only Inductor lowers.
    """
    if op is aten.embedding_dense_backward.default:  # Its decomposition adds with atomics.
        return nodes.is_on_gpu(args[0])
    if is_in_backward() or not _is_functional(op):
        return False
    tensors = [each for each in inductor.leaves(args) if nodes.is_on_gpu(each) and each.dim()]
    if op.overloadpacket in (aten.arange, aten.linspace, aten.logspace):
        is_whole = op.overloadpacket is aten.arange and not any(type(x) is float for x in args)
        return (
            not is_whole and torch.device(kwargs.get("device") or "cpu").type == nodes.DEVICE_TYPE
        )
    if op is aten._to_copy.default:  # Inductor would join this cast with the next.
        return bool(tensors) and kwargs.get("dtype") in HALVES and _only_casts(args[0], kwargs)
    is_left = op.overloadpacket in (*_EXACT, *_EXACT_IF_ROUNDED) or _is_random(op)
    return not is_left and any(map(_is_float_on_gpu, tensors))


def _only_casts(x: torch.Tensor, options: dict[str, Any]) -> bool:
    keeps_format = options.get("memory_format") in (None, torch.preserve_format)
    return keeps_format and options.get("device") in (None, x.device)


def _is_random(op: Overload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _warn(name: str) -> None:
    warn_once(f"compiled {name}", f"compiled code computes {name} otherwise than eager code does")


def lowering(node: Node) -> Lowering | None:
    op: Any = node.target
    if inductor.accumulates_at_indices(node) and _is_float_on_gpu(value(node)):
        return inductor.sorted_index_put if is_batch_invariant_enabled() else None
    # A backward may be compiled outside the mode, and still hold calls that were kept whole.
    if not inductor.expects_decomposed(op):
        if not is_batch_invariant_enabled() or inductor.is_from_backward(node):
            return None
        if op is prims.inductor_seeds.default:
            _warn("random numbers")
    if op in nodes.CASTS:
        return _cast_lowering(node)
    if not _is_functional(op) or _is_random(op) or inductor.always_falls_back(op):
        return None
    if op.overloadpacket in _COMPARISONS:
        is_rounded = nodes.is_on_gpu(value(node)) and _compared_dtype(node) in HALVES
        return _compare if is_rounded else None
    if not any(map(_is_float_on_gpu, inductor.leaves(value(node)))):
        return inductor.eager_kernel if inductor.expects_decomposed(op) else None
    if op.overloadpacket in _EXACT_IF_ROUNDED:
        return _round_result if value(node).dtype in HALVES else None
    if op.overloadpacket in _EXACT:
        given = inductor.arguments(node)
        return inductor.eager_kernel if given.get("accumulate") or given.get("reduce") else None
    return _arithmetic_lowering(node) or inductor.eager_kernel


def _cast_lowering(node: Node) -> Lowering | None:
    own, result = value(node.args[0]).dtype, value(node)
    if not nodes.is_on_gpu(result) or result.dtype not in HALVES:
        return None
    if own == torch.float64 or own.is_complex:  # How often torch rounds these follows its version.
        return inductor.eager_kernel
    return lambda node, x, *_, **__: _stored(x, result.dtype)


def _stored(x: Box, dtype: torch.dtype) -> Box:
    return inductor.pointwise(lambda x: as_stored(x, FP32, dtype), dtype, x)


def _round_result(node: Node, *args: Any, **kwargs: Any) -> Box:
    return _stored(inductor.lowered(node.target, *args, **kwargs), value(node).dtype)


def _compared_dtype(node: Node) -> torch.dtype:
    a, b = map(value, node.args)
    return torch.result_type(a, b if isinstance(b, torch.Tensor) else _like_number(b))


def _like_number(number: Any) -> float:
    return 0.0 if isinstance(number, float | torch.SymFloat) else 0


def _compare(node: Node, a: Box, b: Any) -> Box:
    compare, dtype = getattr(ops, node.target.overloadpacket.__name__), _compared_dtype(node)  # type: ignore[union-attr]
    return inductor.pointwise(
        lambda *pair: compare(*(as_stored(each, FP32, dtype) for each in pair)), torch.bool, a, b
    )


def _arithmetic_lowering(node: Node) -> Lowering | None:
    op, given, result = cast(Any, node.target), inductor.arguments(node), value(node)
    formula = _FORMULAS.get(op.overloadpacket)
    if op is aten.pow.Tensor_Scalar:
        formula = _power(given["exponent"], result.dtype)
    elif op is aten.gelu.default and given["approximate"] == "tanh":
        formula = _gelu_tanh
    elif formula and op.overloadpacket is aten.div:
        # torch multiplies by the reciprocal of a divisor on the CPU.
        is_true = nodes.is_on_gpu(value(given["other"])) and not given.get("rounding_mode")
        formula = formula if is_true else None
    if formula is None or result.dtype not in FLOATS:
        return None
    names = [name for name in ("self", "other", "min", "max", "alpha") if name in given]
    # As in torch, a tensor on the GPU is first cast to the result's dtype, and a number is not.
    fakes = [value(given[name]) for name in names]

    def read(operand: Value, fake: Any) -> Value:
        if nodes.is_on_gpu(fake) and fake.dtype != result.dtype:
            return as_stored(operand, FP32, result.dtype)
        return widened(
            operand, FP32 if type(fake) in (int, float) else getattr(fake, "dtype", None)
        )

    def body(*operands: Value) -> Value:
        return rounded(formula(*map(read, operands, fakes)), result.dtype)

    def lower(node: Node, *args: Any, **kwargs: Any) -> Box:
        boxes = given | dict(zip(given, args, strict=False)) | kwargs
        return inductor.pointwise(body, result.dtype, *(boxes[name] for name in names))

    return lower
