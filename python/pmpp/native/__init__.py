"""The Python side of the CUDA back end: building it and planning its launches."""
