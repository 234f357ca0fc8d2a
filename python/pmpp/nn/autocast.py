"""A weight's cast under autocast, from the cache that torch's own layers use.

The op cannot use that cache, because it gets a transposed view and only a leaf's cast is cached.
The cache has no Python interface, so this calls a torch op that reads it, and takes its cast.
"""

import torch
from torch.nn import functional

from pmpp.torch_private.modules import allows_saved_tensor_hooks


def transposed(weight: torch.Tensor) -> torch.Tensor:
    """`weight.t()`, in autocast's dtype if torch would cast `weight` once for the whole region."""
    if weight.dtype is not torch.float32 or not _is_cached(weight):
        return weight.t()
    # On a GPU, autocast lowers `einsum`, and this one only transposes.
    cast = torch.einsum("ij->ji", weight) if weight.is_cuda else _saved_by_an_empty_product(weight)
    # A cast that torch cached with gradients off would give the weight none.
    return cast if cast.grad_fn is not None or not torch.is_grad_enabled() else weight.t()


def _is_cached(weight: torch.Tensor) -> bool:
    return (
        weight.requires_grad
        and torch.is_autocast_enabled("cuda" if weight.is_cuda else "cpu")
        and not torch.compiler.is_compiling()
        and type(weight) is torch.nn.Parameter
        and (weight.is_cuda or (weight.is_cpu and allows_saved_tensor_hooks()))
        and weight.dim() == 2
        and not torch.jit.is_tracing()
        and torch.is_autocast_cache_enabled()
    )


def _saved_by_an_empty_product(weight: torch.Tensor) -> torch.Tensor:
    saved: list[torch.Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed)
    with torch.inference_mode(False), hooks:
        functional.linear(weight.new_empty(0, weight.shape[1], requires_grad=True), weight)
    return max(saved, key=torch.numel) if weight.numel() else weight.t()
