"""Fast add, grayscale and matmul ops for PyTorch."""
