"""Attention's rules for autograd, and its FLOP count. The log-sum-exp has no derivative."""

from typing import Any, NamedTuple

import torch

from pmpp.core.call import Call
from pmpp.core.op import Result
from pmpp.core.rules import Rules, Tensors
from pmpp.core.sizes import holds
from pmpp.core.unrouted import unrouted
from pmpp.ops.attention import derivatives
from pmpp.ops.attention.derivatives import Inputs
from pmpp.torch_private.dispatch import no_autocast
from pmpp.torch_private.transforms import is_in_forward_mode

Tensor = torch.Tensor
#: The places in the schema of the tensors that can have a gradient: the first five of `Inputs`.
_PLACES = (0, 1, 2, 3, 5)


class _Request(NamedTuple):
    """What a backward pass needs beside its tensors."""

    #: The places in `Inputs` of the gradients to give. They include `q`, `k` and `v`.
    wanted: tuple[int, ...]
    options: dict[str, Any]
    backend: str


def _inputs(tensors: Tensors) -> Inputs:
    """From all of the schema's tensors, in its order."""
    q, k, v, mask, _, sinks, *lengths, block_table, _ = tensors
    if block_table is not None:
        raise NotImplementedError("pmpp._attention: a call with a block_table has no derivative")
    return Inputs._make((q, k, v, mask, sinks, *lengths))


def _options(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if name != "widen"}


def _save(ctx: Any, call: Call, results: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(results[1])
    ctx.save_for_backward(*results, *call.tensors.values())


def _backward(ctx: Any, grad: Tensor, _: None) -> Tensors:
    out, lse, *tensors = ctx.saved_tensors
    x, extents = _inputs(tensors), tensors[4]
    wanted = (0, 1, 2, *(at for at in (3, 4) if ctx.needs_input_grad[_PLACES[at]]))
    request = _Request(wanted, _options(ctx.call), ctx.call.backend)
    if is_in_forward_mode() or holds(grad.numel() == 0):
        grads = _by_formula(request, grad, *x)
    else:
        compute = _Fused.apply if torch.is_grad_enabled() else _Fused.forward
        grads = compute(lambda: request, out, lse, extents, grad, *x)
    found = {_PLACES[at]: each for at, each in zip(wanted, grads, strict=True)}
    return [found.get(place) for place in range(len(tensors))]


def _by_formula(request: _Request, grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    with unrouted(), no_autocast():
        found = [*derivatives.gradients(grad, Inputs(*inputs), **request.options)]
        found[4] = found[4].sum((0, 2, 3))
        wanted = ((found[at], inputs[at]) for at in request.wanted)
        return tuple(each.sum_to_size(like.shape).to(like.dtype) for each, like in wanted)


def _by_kernels(
    request: _Request, out: Tensor, lse: Tensor, extents: Tensor | None, grad: Tensor, x: Inputs
) -> tuple[Tensor, ...]:
    q, k, v, mask, sinks, *lengths = x
    options = {**request.options, "backend": request.backend}
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], k.shape[2])
        if extents is None:
            band = {
                name: each for name, each in options.items() if name not in ("scale", "softcap")
            }
            rows = mask.expand(*mask.shape[:-2], q.shape[2], -1)
            extents = torch.ops.pmpp._mask_extents.default(rows, x.seqused_k, **band)
        extents = extents.contiguous()
    tensors = grad.to(q.dtype), out.to(q.dtype), lse, q, k, v, mask, extents, sinks, *lengths
    *grads, delta = torch.ops.pmpp._attention_backward.default(*tensors, **options)
    if x.mask is not None and 3 in request.wanted:
        # Only Triton has this kernel.
        options["backend"] = "auto" if request.backend == "cuda" else request.backend
        of_mask = torch.ops.pmpp._attention_mask_gradient.default(*tensors, **options)
        grads.append(of_mask.sum_to_size(x.mask.shape))
    if sinks is not None and 4 in request.wanted:
        # A padded query has a delta of zero, and may have a log-sum-exp of NaN.
        terms = (delta * (sinks[:, None] - lse).exp()).where(delta != 0, 0)
        with unrouted():
            grads.append(-terms.sum((0, 2)).to(sinks.dtype))
    return tuple(grads)


class _Fused(torch.autograd.Function):
    """The gradients from the fused kernels. Only differentiating them again builds the scores.

    `torch.func.grad` records its backward pass, and would otherwise need far more memory. The
    first argument is a function that returns the `_Request`, since `vmap` would take that apart.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        request, out, lse, extents, grad, *inputs = arguments
        return _by_kernels(request(), out, lse, extents, grad, Inputs(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.request = inputs[0]()
        ctx.save_for_backward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        tensors, varied = ctx.saved_tensors, (0, *(at + 1 for at in ctx.request.wanted))

        def spread(some: Any, others: Any) -> list[Any]:
            return [some[varied.index(at)] if at in varied else x for at, x in enumerate(others)]

        def formula(*some: Tensor) -> tuple[Tensor, ...]:
            return _by_formula(ctx.request, *spread(some, tensors))

        pull_back = torch.func.vjp(formula, *(tensors[at] for at in varied))[1]
        return *[None] * 4, *spread(pull_back(grads), [None] * len(tensors))


def _tangent(call: Call, tangents: Tensors) -> tuple[Tensor, None]:
    with unrouted(), no_autocast():
        of = [tangents[place] for place in _PLACES]
        return derivatives.tangent(_inputs([*call.tensors.values()]), of, **_options(call)), None


def _flops(call: Call, result: Result) -> int:
    tensors = dict(call.present())
    (batches, heads, queries, value_size), k = result.shape, tensors["k"]
    return 2 * batches * heads * queries * k.shape[2] * (k.shape[3] + value_size)


RULES = Rules(_save, _backward, _tangent, flops=_flops)
