"""matmul's derivatives, batching, sharding, autocast and FLOP count."""

import math

import torch

from pmpp.core import backends
from pmpp.core.call import Call
from pmpp.core.card import card_of
from pmpp.core.op import Result
from pmpp.core.rules import Rules
from pmpp.core.sizes import holds
from pmpp.ops.matmul import batching, derivatives, sharding
from pmpp.ops.matmul.activations import ACTIVATIONS
from pmpp.torch_private.tensors import STAND_INS, is_differentiated, unpack_dual
from pmpp.torch_private.transforms import is_transformed

_UNWRAPPED = (torch.Tensor, torch.nn.Parameter, *STAND_INS)


def _unfuse(call: Call) -> torch.Tensor | None:
    """Makes the activation's input a tensor when something else needs it.

    A derivative would otherwise repeat the product, and a sharded K would be gathered.
    """
    activation = call.options["activation"]
    if activation is None:
        return None
    a, b, bias, residual = call.tensors.values()
    needs_input = not derivatives.result_gives_slope(call) and any(
        tensor is not None and is_differentiated(tensor) for tensor in (a, b, bias)
    )
    if not (needs_input or sharding.splits_k(a, b)):
        return None
    dtype = call.check().dtype
    if needs_input and _can_store_aux(call):
        both = torch.ops.pmpp._matmul_activated.default
        result = both(a, b, bias, activation=activation, backend=call.backend)[1]
    else:
        result = ACTIVATIONS[activation](call.again(activation=None, residual=None))
    return result if residual is None else (result + residual).to(dtype)


def _can_store_aux(call: Call) -> bool:
    """Whether `activated.py` can serve. The number of rows has no say, so a row keeps its bits."""
    tensors = dict(call.present())
    return (
        _has_two_results(call)
        and call.options["batch_invariant"]
        and tensors["b"].dim() > 1
        and not holds(tensors["a"].shape[-1] == 0)
        and ("bias" not in tensors or tensors["bias"].dim() <= 1)
        and not is_transformed()
        and not torch.compiler.is_exporting()
        and all(type(t) in _UNWRAPPED and _has_no_tangent(t) for t in tensors.values())
    )


def _has_two_results(call: Call) -> bool:
    a = dict(call.present())["a"]
    return (
        a.is_cuda
        and a.itemsize == 2
        and call.options["out_dtype"] != torch.float32
        and call.backend in ("auto", "cuda")
        and torch.cuda.is_available()
        and not backends.why_no_kernels(a.device)
        and card_of(a.device).arch == 90
    )


def _has_no_tangent(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or unpack_dual(tensor)[1] is None


def _autocast(name: str, dtype: torch.dtype) -> bool:
    """The kernels add an fp32 bias or residual as it is, which saves a pass over it."""
    return name in ("a", "b") or dtype != torch.float32


def flops(call: Call, result: Result) -> int:
    return 2 * math.prod(result.shape) * dict(call.present())["a"].shape[-1]


RULES = Rules(
    save=derivatives.save,
    backward=derivatives.backward,
    tangent=derivatives.tangent,
    batch=batching.batch,
    shardings=sharding.shardings,
    unfuse=_unfuse,
    autocast=_autocast,
    flops=flops,
)
