"""The grouped and gated products in Triton: matmul's main loop, another tile scheduler."""
