"""The Triton back end of vadd."""
