"""The Triton back end of `_scatter_sum`."""
