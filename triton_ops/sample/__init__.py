"""The Triton back end of `sample`."""
