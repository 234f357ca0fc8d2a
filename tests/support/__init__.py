"""Helpers for tests: bitwise comparison, guard bytes and fresh processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GUARD_BYTES = 256
_GUARD_VALUE = 0xA5

HAS_JIT = hasattr(torch.jit, "trace")
needs_jit = pytest.mark.skipif(not HAS_JIT, reason="this torch has no TorchScript")


def assert_same_bits(actual, expected):
    """Equal shape, dtype and bits, on any devices. All NaNs count as one; 0.0 is not -0.0."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual = actual.detach().resolve_neg()
    expected = expected.detach().resolve_neg().to(actual.device)
    bits = INTEGERS[actual.element_size()]
    differs = actual.view(bits) != expected.view(bits)
    if actual.is_floating_point():
        differs &= ~(actual.isnan() & expected.isnan())
    if differs.any():
        index = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(differs.sum())} of {differs.numel()} elements differ; at {index}, "
            f"{actual[index].item()!r} should be {expected[index].item()!r}"
        )


class Guarded:
    """`.tensor`, an `out` filled with NaN or junk, with guard bytes around it and in its gaps.

    `offset` counts elements from a 256-byte boundary; `strides` default to contiguous.
    """

    def __init__(self, shape, dtype, device, *, strides=None, offset=0):
        if strides is None:
            strides = torch.empty(shape, device="meta").stride()
        extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
        size = 2 * _GUARD_BYTES + (offset + extent) * dtype.itemsize
        self._bytes = torch.full((size,), _GUARD_VALUE, dtype=torch.uint8, device=device)
        self._geometry = (tuple(shape), tuple(strides), _GUARD_BYTES // dtype.itemsize + offset)
        self.tensor = self._bytes.view(dtype).as_strided(*self._geometry)
        if dtype.is_floating_point:
            self.tensor.fill_(float("nan"))

    def assert_intact(self):
        """Nothing outside `.tensor` was written."""
        written = (self._bytes != _GUARD_VALUE).view(-1, self.tensor.element_size()).any(dim=1)
        written.as_strided(*self._geometry).fill_(False)
        strays = (written.nonzero().flatten() - self._geometry[2]).tolist()
        assert not strays, f"written outside out, at these elements from its start: {strays[:8]}"


def run_python(code, **environment):
    """Runs `code` in a fresh process that can import the tests' modules, and gives its output.

    A variable given as None is unset.
    """
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
