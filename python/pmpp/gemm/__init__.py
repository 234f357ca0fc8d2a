"""Plans the CUDA kernels of matrix products. `select.py` says which family runs a product."""
