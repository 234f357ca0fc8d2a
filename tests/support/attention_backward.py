"""What the tests of attention's gradients share: an oracle, and the two backward ops as one."""

import torch

from pmpp.ops.attention.formula import formula

TENSORS = ("mask", "extents", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seqused_k")
BAND = {"is_causal": False, "lower_right": False, "window_left": -1, "window_right": -1}


def split_arguments(q, arguments):
    """The optional tensors in the schema's order, and every option."""
    options = {"scale": q.shape[-1] ** -0.5, "softcap": 0.0, **BAND, **arguments}
    return [options.pop(name, None) for name in TENSORS], options


def exact_gradients(grad, q, k, v, saved=None, **arguments):
    """Autograd's, through the forward's formula in fp64: of `q`, `k`, `v` and an additive mask.

    `saved` is the forward's rounded result, from which the backward op takes `(grad * result).sum`.
    An error in that sum moves the gradients as a gradient of the log-sum-exp would.
    """
    (mask, *others), options = split_arguments(q, arguments)
    is_additive = mask is not None and mask.dtype != torch.bool
    leaves = [x.detach().double().requires_grad_() for x in (q, k, v, mask)[: 3 + is_additive]]
    result, lse = formula(*(*leaves, mask)[:4], *others, None, None, widen=False, **options)
    if saved is None:
        return torch.autograd.grad(result, leaves, grad.double())
    error = (grad * (result.detach() - saved)).sum(-1)
    return torch.autograd.grad((result, lse), leaves, (grad.double(), error.float()))


def backward_call(grad, q, k, v, **arguments):
    """The tensors and options of the backward ops. The forward's results come from its formula."""
    (mask, _, *others), options = split_arguments(q, arguments)
    result, lse = formula(q, k, v, mask, None, *others, None, None, widen=False, **options)
    extents = None
    if mask is not None:
        rows, band = mask.expand(*mask.shape[:-2], q.shape[2], -1), {x: options[x] for x in BAND}
        extents = torch.ops.pmpp._mask_extents(rows, others[-1], **band, backend="torch")
    return (grad, result, lse, q, k, v, mask, extents, *others), options


def gradients(backend, grad, q, k, v, **arguments):
    """As `exact_gradients`, from the ops."""
    tensors, options = backward_call(grad, q, k, v, **arguments)
    found = torch.ops.pmpp._attention_backward(*tensors, **options, backend=backend)[:3]
    if (mask := arguments.get("mask")) is None or mask.dtype == torch.bool:
        return found
    backend = "triton" if backend == "cuda" else backend
    return *found, torch.ops.pmpp._attention_mask_gradient(*tensors, **options, backend=backend)


def assert_gradients_close(found, expected, dtype):
    """Row by row, so that one wrong row shows. The floor is for rows whose terms cancel."""
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    for name, ours, exact in zip(("q", "k", "v", "mask"), found, expected, strict=False):
        assert ours.shape == exact.shape, name
        errors, norms = (x.norm(dim=-1) for x in (ours.double() - exact, exact))
        floor = max(norms.square().mean().sqrt().item(), 0.25 * exact.shape[-1] ** 0.5)
        excess = (errors / (tolerance * (norms + floor))).nan_to_num(torch.inf)
        at = [int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)]
        assert excess.max() <= 1, f"{name}: row {at} is off by {excess.max():.2f} tolerances"
