"""Attention's gradients on torch's fused kernels, kept clear of the input that those get wrong.

The work is one op, `_attention_backward`, so that the compiler cannot change a layout under it.
"""

import math

import torch
from torch.backends import cuda
from torch.nn.functional import pad

from pmpp.core.card import card_of
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.core.sizes import holds
from pmpp.core.unrouted import unrouted
from pmpp.ops.attention.derivatives import causal_mask, per_query_head, sum_of_group
from pmpp.torch_private import attention as kernels

Tensor = torch.Tensor

#: The kernels put the batch and the heads on the grid's second and third axes.
_MAX_GRID = 65535
#: A row of an additive mask whose largest entry is this far from zero is moved back to zero, since
#: the log-sum-exp would lose its precision.
_FAR = 4096.0
#: Beside an entry of this size, fp32 has no bit left for a score.
_ABSORBING = 2.0**24


def choose_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool
) -> str | None:
    """A kernel that `sdpa_kernel` allows now and that is right for the call, if there is one."""
    if not q.is_cuda or holds(q.numel() == 0) or any(holds(n > _MAX_GRID) for n in q.shape[:2]):
        return None
    is_grouped = not holds(q.shape[1] == k.shape[1])
    call = cuda.SDPAParams(q, k, v, None, 0.0, is_causal and mask is None, is_grouped)
    # cuDNN has no gradient for a mask, and takes none in fp32.
    fits_cudnn = mask is None or (mask.dtype in (torch.bool, q.dtype) and not mask.requires_grad)
    prefers_cudnn = card_of(q.device).arch // 10 in (9, 10) and holds(q.shape[2] > 1)
    with torch.enable_grad():  # Torch then answers for its backward kernels too.
        if fits_cudnn and prefers_cudnn and cuda.can_use_cudnn_attention(call):
            return "cudnn"
        if mask is None and cuda.can_use_flash_attention(call):
            return "flash"
    return "efficient" if cuda.mem_efficient_sdp_enabled() else None


def _compute(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
    is_causal: bool,
    kernel: str,
    wants_mask: bool,
) -> tuple[Tensor, ...]:
    given = q, k, v, mask if wants_mask else None
    saved: tuple[Tensor, Tensor] | None = out, lse
    with unrouted():
        if mask is not None:
            if mask.dtype == torch.float32:  # The kernels would round it to the dtype of `q`.
                grad, q, k, v = grad.float(), q.float(), k.float(), v.float()
            is_additive, mask = mask.dtype != torch.bool, _additive(mask, q, k, is_causal)
            if is_additive:
                (grad, q, mask), saved = _near_zero(grad, q, mask), None
            mask, is_causal = _as_bias(mask, q, k), False
        x = kernels.Inputs(_aligned(q), _aligned(k), _aligned(v), mask, is_causal, scale)
        found = _run(kernel, x, _aligned(grad), saved, wants_mask)
        return tuple(
            q.new_empty(0) if like is None else _laid_out(found[index], like)
            for index, like in enumerate(given)
        )


def _run(
    kernel: str,
    x: kernels.Inputs,
    grad: Tensor,
    saved: tuple[Tensor, Tensor] | None,
    wants_mask: bool,
) -> tuple[Tensor, ...]:
    if kernel == "cudnn":
        return kernels.cudnn(x, grad, saved)
    if kernel == "flash":
        assert saved is not None
        return kernels.flash(x, grad, saved)
    heads, key_heads = x.q.shape[1], x.k.shape[1]
    if heads == key_heads:
        return kernels.efficient(x, grad, saved, wants_mask)
    repeated = x._replace(k=per_query_head(x.k, heads), v=per_query_head(x.v, heads))
    dq, dk, dv, of_bias = kernels.efficient(repeated, grad, saved, wants_mask)
    return dq, sum_of_group(dk, key_heads), sum_of_group(dv, key_heads), of_bias


def _additive(mask: Tensor, q: Tensor, k: Tensor, is_causal: bool) -> Tensor:
    """With four axes, and causal if the call is: not every kernel takes both."""
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.dtype == torch.bool:
        mask = q.new_zeros(()).where(mask, -math.inf)
    return mask.where(causal_mask(q, k), -math.inf) if is_causal else mask


def _near_zero(grad: Tensor, q: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same problem with no row of the mask far from zero, as a padded query's row is."""
    row_max = mask.amax(-1, keepdim=True)
    is_empty, size = row_max.isneginf(), row_max.float().abs()
    mask = (mask - row_max.where(size > _FAR, 0)).masked_fill(is_empty, 0)
    # Where the mask has absorbed the scores, the forward has weighed the keys by the mask alone.
    return grad.masked_fill(is_empty, 0), q.masked_fill(size >= _ABSORBING, 0), mask


def _as_bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The kernels read its rows in aligned vectors."""
    keys = k.shape[2]
    rows = pad(mask.expand(-1, -1, -1, keys), (0, -keys % VECTOR_BYTES)).contiguous()
    return rows[..., :keys].expand(q.shape[0], -1, q.shape[2], -1)


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it if it is broadcast or its rows are not aligned vectors."""
    steps = [stride * x.itemsize for stride in x.stride()[:3]]
    if x.stride(3) == 1 and all(n and n % VECTOR_BYTES == 0 for n in (x.data_ptr(), *steps)):
        return x
    return x.new_empty(x.shape).copy_(x)


def _laid_out(grad: Tensor, like: Tensor) -> Tensor:
    """As the fake promises."""
    grad, result = grad.sum_to_size(like.shape), torch.empty_like(like, device="meta")
    is_fit = (grad.dtype, grad.stride()) == (result.dtype, result.stride())
    return grad if is_fit else torch.empty_like(like).copy_(grad)


def _fake(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *others: object
) -> tuple[Tensor, ...]:
    of_mask = torch.empty_like(mask) if mask is not None and others[-1] else q.new_empty(0)
    return *map(torch.empty_like, (q, k, v)), of_mask


_library = torch.library.Library("pmpp", "FRAGMENT")
_library.define(
    "_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, "
    "Tensor lse, float scale, bool is_causal, str kernel, bool wants_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.needs_exact_strides,
)
_library.impl("_attention_backward", _compute, "CompositeExplicitAutograd")
_library.impl("_attention_backward", _fake, "Meta")
