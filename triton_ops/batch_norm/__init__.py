"""The Triton back end of `_batch_norm`."""
