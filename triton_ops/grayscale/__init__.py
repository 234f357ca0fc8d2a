"""The Triton back end of grayscale."""
