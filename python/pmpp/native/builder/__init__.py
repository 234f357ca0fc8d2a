"""Turns the CUDA sources into libraries, on first use and ahead of time alike.

`setup.py` imports this package before pmpp is installed, so it uses nothing else of pmpp.
"""


class Unavailable(RuntimeError):
    """The CUDA back end cannot be built or loaded. The message says why, and how to fix it."""


class CompileFailed(Unavailable):
    """The tools were all there, but did not produce a library."""
