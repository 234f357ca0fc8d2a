"""The Triton back end of grayscale."""

from pmpp.triton_ops.grayscale.launch import prepare

__all__ = ["prepare"]
