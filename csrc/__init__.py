"""Sources of the CUDA back end."""
