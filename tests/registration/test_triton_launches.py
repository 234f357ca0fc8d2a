"""On a GPU, C++ launches every op's Triton kernels. test_binding.py checks that without one."""

import pytest
import torch
from support import assert_same_bits
from support.triton_calls import CALLS, python_files_run_by

from pmpp.core.call import Call
from pmpp.native import build
from pmpp.registration.launches import TritonLaunch

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_runs_no_python_and_gives_the_bits_of_pythons_launch(name):
    build.load(build.BINDINGS)
    op, tensors, options = CALLS[name]("cuda")
    overload = getattr(torch.ops.pmpp, op.name).default
    for _ in range(2):
        overload(*tensors, **options)

    op, tensors, options = CALLS[name]("cuda")  # New values, at new addresses.
    results = []
    assert python_files_run_by(lambda: results.append(overload(*tensors, **options))) == set()
    call = Call.bind(op, tensors, options)
    expected = TritonLaunch(call, call.results(), None, None)(tensors, options, None)
    for pair in zip(op.unpack(results[0]), op.unpack(expected), strict=True):
        assert_same_bits(*pair)
