"""The recurrence of linear attention as it is defined: token by token, in fp64."""

import torch


def stepwise(
    q, k, v, g, beta, state=None, sequences=None, *,
    scale=1.0, delta=True, normalize=False, transposed=False, widen=False,
):  # fmt: skip
    """The state is kept in fp32, as a cache keeps it."""
    dtype = torch.float32 if widen else q.dtype
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    if normalize:
        q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if state is None:
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
    elif transposed:
        state = state.mT
    outs = [v[:, :0]]
    for t in range(v.shape[1]):
        if sequences is not None and t:
            starts = sequences[:, t] != sequences[:, t - 1]
            state = state.masked_fill(starts[:, None, None, None], 0)
        state, key = state * g[:, t, :, :, None].exp(), k[:, t, :, :, None]
        update = v[:, t] - (key * state).sum(2) if delta else v[:, t]
        state = (state + key * (update * beta[:, t, :, None])[:, :, None]).float()
        outs.append(scale * (q[:, t, :, :, None] * state).sum(2)[:, None])
    return torch.cat(outs, 1).to(dtype), state.mT if transposed else state


def operands(rule, batch, tokens, heads, rows, columns, dtype, device):
    """The tensors and options of a call, as a model of this rule makes it."""
    is_mamba = rule == "add"
    q, k = torch.randn(2, batch, tokens, max(heads // 2, 1), rows, device=device).to(dtype)
    v = torch.randn(batch, tokens, heads, columns, device=device).to(dtype)
    g = -torch.rand(batch, tokens, heads, rows if rule == "row_delta" else 1, device=device) / 8
    beta = torch.rand(batch, tokens, heads, device=device).to(torch.float32 if is_mamba else dtype)
    sides = (columns, rows) if is_mamba else (rows, columns)
    options = {"delta": not is_mamba, "normalize": not is_mamba, "transposed": is_mamba}
    state = torch.randn(batch, heads, *sides, device=device)
    return [q, k, v, g, beta, state], {**options, "widen": is_mamba, "scale": 0.3}
