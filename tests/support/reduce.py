"""Each kind of reduction in torch's own ops, and the `parameter` that these stand for."""

import torch

PARAMETERS = {"var": 1.0, "std": 0.5, "norm": 2.5}
ORACLES = {
    "sum": torch.sum,
    "nansum": torch.nansum,
    "mean": torch.mean,
    "mean_square": lambda x, dim: x.square().mean(dim),
    "var": torch.var,
    "std": lambda x, dim: x.std(dim, correction=0.5),
    "norm0": lambda x, dim: x.norm(0, dim),
    "norm1": lambda x, dim: x.norm(1, dim),
    "norm2": lambda x, dim: x.norm(2, dim),
    "norm": lambda x, dim: x.norm(2.5, dim),
    "logsumexp": torch.logsumexp,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "cumsum": torch.cumsum,
}
