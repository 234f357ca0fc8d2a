"""The functions of recurrent layers that `transformers` lets kernels replace, on pmpp's ops.

Each has the library's signature, and returns `NotImplemented` for a call that it cannot serve.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from pmpp.ops.recurrence.cuda import MOST_ROWS

Tensor = torch.Tensor

#: Keyword arguments by which `recurrent.py` passes on what the library does not.
POSITIONS, STEP_LIMITS = "pmpp_positions", "pmpp_step_limits"

_ACTIVATIONS = (None, "silu", "swish")


def _sequences(batch: int, tokens: int, given: Mapping[str, Any]) -> Tensor | None:
    """Numbers the sequences that are packed into each row. None if there can be only one."""
    if tokens < 2:
        return None
    bounds = given.get("cu_seqlens") if "cu_seqlens" in given else given.get("cu_seq_lens_q")
    if given.get("seq_idx") is not None:
        numbers = given["seq_idx"].long()
    elif given.get(POSITIONS) is not None:  # The library's own rule for attention.
        positions = given[POSITIONS]
        numbers = positions.long() - torch.arange(positions.shape[1], device=positions.device)
        numbers = functional.pad((numbers[:, 1:] != numbers[:, :-1]).cumsum(1), (1, 0))
    elif bounds is not None:
        places = torch.arange(batch * tokens, device=bounds.device).view(batch, tokens)
        numbers = torch.bucketize(places, bounds, right=True)
    else:
        return None
    return numbers[:, :tokens].expand(batch, -1)


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]


def causal_convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    if activation not in _ACTIVATIONS or dilation != 1:
        return NotImplemented
    batch, _, tokens = hidden_states.shape
    if (sequences := _sequences(batch, tokens, kwargs)) is not None:
        # Tokens from the cache may come first. They belong to the row's first sequence.
        cached = sequences[:, :1].expand(-1, tokens - sequences.shape[1])
        sequences = torch.cat([cached, sequences], 1)
    return torch.ops.pmpp._causal_convolution.default(
        hidden_states, weight, bias, sequences, silu=activation is not None
    )


def causal_convolution_step(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    if activation not in _ACTIVATIONS:
        return NotImplemented
    x, kept = torch.cat([conv_state, hidden_states], 2), conv_state.shape[2]
    conv_state.copy_(x.narrow(2, hidden_states.shape[2], kept))
    return torch.ops.pmpp._causal_convolution.default(
        x, weight, bias, first=kept, silu=activation is not None
    )


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    batch, tokens, _, width = key.shape
    if width > MOST_ROWS or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    out, state = torch.ops.pmpp._linear_attention.default(
        *_dense(query, key, value),
        g.float().unsqueeze(3) if g.dim() == 3 else g.float().contiguous(),
        beta if beta.dtype == key.dtype else beta.float(),
        None if initial_state is None else initial_state.float(),
        _sequences(batch, tokens, kwargs),
        scale=1 / math.sqrt(width),
        normalize=use_qk_l2norm_in_kernel,
    )
    return out, state if output_final_state else None


def chunked_delta_rule(*args: Any, **kwargs: Any) -> Any:
    """Its sixth argument is the size of a chunk."""
    return delta_rule(*args[:5], *args[6:], **kwargs)


def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """The result is fp32, as that of the library's prefill is."""
    if B.shape[3] > MOST_ROWS or not hidden_states.dtype == B.dtype == C.dtype:
        return NotImplemented
    step = dt.float() if dt_bias is None else dt.float() + dt_bias
    step = (functional.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    out, state = torch.ops.pmpp._linear_attention.default(
        *_dense(C, B, hidden_states),
        (step * A).unsqueeze(3),
        step,
        None if initial_states is None else initial_states.float(),
        _sequences(dt.shape[0], dt.shape[1], kwargs),
        delta=False,
        transposed=True,
        widen=True,
    )
    out = out if D is None else out + hidden_states * D.float().unsqueeze(1)
    out = out if z is None else out * functional.silu(z)
    return (out, state) if return_final_states else out


def mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """The library expands each head's numbers to the head's width."""
    found = mamba2(
        hidden_states[:, None],
        dt[:, None, :, 0],
        A[:, 0, 0],
        B[:, None],
        C[:, None],
        chunk_size=1,
        D=None if D is None else D[:, 0],
        dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state,
        dt_softplus=dt_softplus,
        dt_limit=kwargs.get(STEP_LIMITS, (0.0, math.inf)),
        return_final_states=True,
        z=None if z is None else z[:, None],
    )
    if found is NotImplemented:
        return found
    state.copy_(found[1])
    return found[0][:, 0]


def _unserved(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


#: By the function's name in a model's module.
REPLACEMENTS = {
    "causal_conv1d_fn": causal_convolution,
    "causal_conv1d_update": causal_convolution_step,
    "torch_chunk_gated_delta_rule": chunked_delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": chunked_delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2,
    "mamba2_selective_state_update": mamba2_step,
    # These fuse a whole layer for training. None asks the layer to call its parts.
    "mamba2_split_conv1d_scan_combined": lambda *args, **kwargs: None,
    "mamba_inner_fn": lambda *args, **kwargs: None,
    # Mamba-1 has a decay for each element of its state.
    "mamba_selective_scan": _unserved,
    "mamba_selective_state_update": _unserved,
}
