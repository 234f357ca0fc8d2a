"""What the tests of `pmpp.compiler` share. Without a GPU, the passes take over the CPU."""

import re

import pytest
import torch
import torch._inductor.compile_fx  # Importing it installs the passes.
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.utils import run_and_get_code
from torch._inductor.virtualized import ops

from pmpp.compiler import arithmetic, nodes
from support.invariance import DEVICE, take_over_device

ON_GPU = DEVICE == "cuda"


def _wide(function):
    """One rounding to fp32. A product of two fp32 values is exact in fp64."""
    return lambda *values: ops.to_dtype(
        function(*(ops.to_dtype(each, torch.float64) for each in values)), torch.float32
    )


#: What each PTX instruction computes, for Inductor's C++.
_ON_CPU = {
    "mov": lambda x: ops.copysign(x, x),
    "neg": lambda x: ops.neg(x),
    "abs": lambda x: ops.abs(x),
    "add.rn": lambda a, b: ops.add(a, b),
    "sub.rn": lambda a, b: ops.sub(a, b),
    "mul.rn": lambda a, b: ops.mul(a, b),
    "div.rn": lambda a, b: ops.truediv(a, b),
    "fma.rn": _wide(lambda a, b, c: ops.add(ops.mul(a, b), c)),
    "rcp.rn": lambda x: ops.reciprocal(x),
    "sqrt.rn": lambda x: ops.sqrt(x),
    "rsqrt.approx": lambda x: ops.rsqrt(x),
    "max": lambda a, b: ops.where(ops.gt(a, b), a, b),
    "min": lambda a, b: ops.where(ops.lt(a, b), a, b),
    "max.NaN": lambda a, b: ops.maximum(a, b),
    "min.NaN": lambda a, b: ops.minimum(a, b),
    "cvt.rmi.f32": lambda x: ops.floor(x),
    # Inductor cannot fold the real instruction into a constant or an index, and `copysign` neither.
    "cvt.rn.bf16x2": lambda x, zero: ops.to_dtype(
        arithmetic.narrowed(ops.copysign(x, x), torch.bfloat16), torch.float32
    ),
    "cvt.rni.f32": lambda x: ops.round(x),
}


def _sum_in_fp32(a, b, dtype):
    """Inductor's C++ has no 16-bit arithmetic."""
    a, b = (arithmetic.as_stored(each, torch.float32, dtype) for each in (a, b))
    return arithmetic.rounded(ops.add(a, b), dtype)


@pytest.fixture
def device(monkeypatch):
    take_over_device(monkeypatch)
    monkeypatch.setattr(nodes, "DEVICE_TYPE", DEVICE)
    if not ON_GPU:
        monkeypatch.setattr(arithmetic, "_instruction", lambda name, values: _ON_CPU[name](*values))
        monkeypatch.setattr(arithmetic, "packed_sum", _sum_in_fp32)
        # Inductor's C++ would undo a cast to 16 bits and back, which its Triton keeps.
        monkeypatch.setattr(CppKernel, "cache_dtype_convert", lambda *args: None)
    # The key of a graph on disk does not know of these changes.
    with torch._inductor.config.patch(fx_graph_cache=ON_GPU):
        yield DEVICE


def compiled(function, *inputs, **options):
    """The result under Inductor, and the names of the ops that its code calls."""
    result, codes = run_and_get_code(torch.compile(function, fullgraph=True, **options), *inputs)
    return result, [name for code in codes for name in calls_in(code)]


def calls_in(code):
    return re.findall(r"^ +(?:\w+ = )?torch\.ops\.(?:pmpp|aten)\.(\w+)\.", code, re.MULTILINE)
