"""The Triton back end of vadd."""

from pmpp.triton_ops.vadd.launch import prepare

__all__ = ["prepare"]
