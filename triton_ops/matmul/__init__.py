"""The Triton back end of matmul."""

from pmpp.triton_ops.matmul.launch import prepare

__all__ = ["prepare"]
