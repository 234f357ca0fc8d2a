"""The Triton back end of `_convolution`."""
