"""The Triton back end of `_causal_convolution`."""
