"""The Triton back end of the grouped and gated products, on matmul's kernel."""
