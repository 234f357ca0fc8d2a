"""The Triton back end of the anchored product."""
