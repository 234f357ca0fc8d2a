"""The ops as GPU MODE's KernelBot calls them: each fills and returns the last item of `data`."""

import torch

__all__ = ["grayscale", "matmul", "vadd"]


def vadd(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """For `(a, b, out)`: `out = a + b`."""
    a, b, out = data
    return torch.ops.pmpp.vadd.out(a, b, out=out)


def grayscale(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """For `(rgb, out)`, H×W×3 and H×W: `out = 0.2989 R + 0.5870 G + 0.1140 B`."""
    rgb, out = data
    return torch.ops.pmpp.grayscale.out(rgb, out=out)


def matmul(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """For `(a, b, c)`: `c = a @ b`."""
    a, b, c = data
    return torch.ops.pmpp.matmul.out(a, b, out=c)
