"""Checks of a generated file, for a process in which pmpp cannot be imported."""

import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support import Guarded, assert_same_bits

DTYPES = {"vadd": torch.float16, "grayscale": torch.float32, "matmul": torch.float16}


def load(path):
    with pytest.raises(ImportError):
        import pmpp  # noqa: F401
    return runpy.run_path(path)["custom_kernel"]


def inputs_for(op, shapes, device, offset=None):
    """Drawn as KernelBot draws them, or `offset` elements past an aligned address.

    The latter kind of matmul sums small integers, since cuBLAS may sum odd shapes in any order.
    """
    tensors = [Guarded(shape, DTYPES[op], device, offset=offset or 0).tensor for shape in shapes]
    if op == "matmul" and offset is not None:
        return [tensor.random_(-3, 4) for tensor in tensors]
    return [tensor.normal_() if op == "vadd" else tensor.uniform_() for tensor in tensors]


def check_call(custom_kernel, op, shapes, device, offset):
    for _ in ("first", "planned"):
        inputs = inputs_for(op, shapes[:-1], device, offset)
        out = Guarded(shapes[-1], DTYPES[op], device, offset=offset or 0)
        assert custom_kernel((*inputs, out.tensor)) is out.tensor
        if op == "grayscale":
            expected = (inputs[0] * inputs[0].new_tensor([0.2989, 0.5870, 0.1140])).sum(-1)
            torch.testing.assert_close(out.tensor, expected, rtol=1e-4, atol=1e-4)
        else:
            assert_same_bits(out.tensor, (torch.add if op == "vadd" else torch.matmul)(*inputs))
        out.assert_intact()


def check_refusals(custom_kernel, op, shapes, device):
    """After a good call of the same shapes, whose plan must not serve these."""
    *inputs, out = inputs_for(op, shapes, device)
    custom_kernel((*inputs, out))
    first, *rest = inputs
    before = first.clone()
    for data, error, message in [
        (out, TypeError, "data is a Tensor"),
        ((out,), ValueError, "data has 1 items"),
        ((None, *rest, out), TypeError, "is a NoneType"),
        ((first.double(), *rest, out), TypeError, "has dtype torch.float64"),
        ((first.to_sparse(), *rest, out), TypeError, "sparse"),
        ((torch._neg_view(first), *rest, out), TypeError, "negated"),
        ((first.to("meta"), *rest, out), ValueError, "is on meta"),
        ((*inputs, out[1:]), ValueError, r"out has shape \("),
        ((*inputs, out.T.contiguous().T), ValueError, "out has strides"),
        (
            (*inputs, first.as_strided(out.shape, out.stride(), first.storage_offset() + 8)),
            ValueError,
            "out overlaps",
        ),
    ]:
        with pytest.raises(error, match=message):
            custom_kernel(data)
    assert_same_bits(first, before)
    if op == "vadd":
        assert_same_bits(custom_kernel((*inputs, first)), before + rest[0])


def check_new_thread(custom_kernel, op, shapes, device):
    """Such a thread has no CUDA context yet."""
    *inputs, out = inputs_for(op, shapes, device)
    expected = custom_kernel((*inputs, torch.empty_like(out)))
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(custom_kernel, (*inputs, out)).result(), expected)


def check_file(path, op, device, calls):
    """`calls` are pairs of shapes and an offset. Reports every one that fails."""
    torch.manual_seed(0)
    torch.zeros(1, device=device)
    start, failures = time.perf_counter(), []
    custom_kernel = load(path)
    marks = [f"import {time.perf_counter() - start:.1f}"]
    for shapes, offset in calls:
        try:
            check_call(custom_kernel, op, shapes, device, offset)
        except Exception as error:
            failures.append(f"{shapes}, offset {offset}: {error!r}")
        marks.append(f"{shapes[-1]} {time.perf_counter() - start:.1f}")
    print(f"{path}, seconds since the start: {', '.join(marks)}")
    assert not failures, "\n".join(failures)
    check_refusals(custom_kernel, op, calls[0][0], device)
    check_new_thread(custom_kernel, op, calls[0][0], device)


#: out = x + scale * y, over four floats.
AXPY = """
#include "csrc/kernels/step.h"
static const pmpp::Registration axpy("axpy", [](const pmpp::Settings& settings) -> pmpp::Step {
  return [scale = settings.integer("scale")](const pmpp::Call& call) {
    float* const* buffers = reinterpret_cast<float* const*>(call.buffers);
    for (int i = 0; i < 4; ++i) buffers[0][i] = buffers[1][i] + scale * buffers[2][i];
  };
});
"""


def check_binding(path):
    """Builds a matmul file's binding with `AXPY`, and runs that through it."""
    file = {"__name__": "submission"}
    exec(Path(path).read_text("utf-8").rpartition("custom_kernel = serve")[0], file)
    file["FILES"]["axpy.cpp"] = AXPY
    extension = file["Extension"](file["PACKAGE"], file["FILES"], file["EXPECTED"])
    module = sys.modules[file["Extension"].__module__]
    module.CXX_FLAGS = ["-O0"]  # Quicker to compile.
    folder = extension.binding().library().parent
    folder.mkdir(parents=True)
    (folder / "lock").touch()
    binding = extension.binding().load()

    memory = "memory scratch=16\n"
    plan = memory + (
        "axpy buffers=scratch,x,y offsets=0,0,0 scale=2\n"
        "axpy buffers=out,scratch,y offsets=0,0,0 scale=1"
    )
    x, y, out = torch.arange(4.0), torch.ones(4), torch.zeros(4)
    assert not binding.run((x, y, out))
    binding.prepare_and_run((x, y, out), "x y out", plan)
    assert out.tolist() == [3, 4, 5, 6]
    references = sys.getrefcount(x), x._use_count()
    assert binding.run([y, x, out])
    assert out.tolist() == [1, 4, 7, 10]
    assert (sys.getrefcount(x), x._use_count()) == references
    others = (
        None,
        x.int(),
        x[:3],
        x.to_sparse(),
        x.to("meta"),
        torch._neg_view(x),
        out,
        x[:1].expand(4),
    )
    assert not any(binding.run((other, y, out)) for other in others)
    assert not any(binding.run(data) for data in (out, (), (y, out)))

    # Once loaded, a kernel is found, and gets as far as reading its settings.
    name = next(iter(file["EXPECTED"]))
    arguments = ((x, out), "x out", f"{memory}{name} buffers=out offsets=0")
    with pytest.raises(RuntimeError, match="no kernel named"):
        binding.prepare_and_run(*arguments)
    extension.load_kernels([name])
    with pytest.raises(RuntimeError, match=f"the plan for {name} has no setting"):
        binding.prepare_and_run(*arguments)
