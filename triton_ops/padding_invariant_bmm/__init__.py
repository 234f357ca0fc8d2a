"""The Triton back end of `padding_invariant_bmm`."""
