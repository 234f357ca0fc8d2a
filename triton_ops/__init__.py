"""The Triton back end: kernels, launchers and their configs. It registers nothing."""
