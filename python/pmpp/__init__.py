"""Fast add, grayscale and matmul ops for PyTorch. Importing this defines `torch.ops.pmpp`."""

from pmpp import kernelbot, nn
from pmpp.graphs.replay import replay
from pmpp.ops.grayscale import grayscale
from pmpp.ops.matmul import matmul
from pmpp.ops.vadd import vadd
from pmpp.registration.library import register_all as _register_all

__all__ = ["grayscale", "kernelbot", "matmul", "nn", "replay", "vadd"]

_register_all()
