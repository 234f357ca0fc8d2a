"""Compiles the Triton back end's launches for a given card, with no GPU and no driver.

The work is done in a fresh process, since this one's kernels may belong to the interpreter.
Starting it takes seconds, so pass all cases and architectures in one call.
"""

import pickle
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pmpp.catalog import ALL
from pmpp.core.call import Call
from pmpp.core.card import H100, Card
from pmpp.core.op import allocate
from pmpp.tuning.space import prepare
from support import run_python

#: An A100, an RTX 3090, an L4, an H100, a B200 and an RTX 5090.
CARDS = {
    80: Card(arch=80, num_sms=108, shared_memory=166_912, l2_bytes=40 << 20),
    86: Card(arch=86, num_sms=82, shared_memory=101_376, l2_bytes=6 << 20),
    89: Card(arch=89, num_sms=58, shared_memory=101_376, l2_bytes=48 << 20),
    90: H100,
    100: Card(arch=100, num_sms=148, shared_memory=232_448, l2_bytes=126 << 20),
    120: Card(arch=120, num_sms=170, shared_memory=101_376, l2_bytes=96 << 20),
}
_TENSOR_MEMORY_COLUMNS = 512


class Case(NamedTuple):
    """One call. Only the tensors' layouts count, so large ones can be on the meta device."""

    tensors: tuple
    options: dict | None = None
    out: torch.Tensor | None = None
    #: Passed to `prepare`.
    config: Any = None


class Kernel(NamedTuple):
    """A compiled kernel, launched by `cases[case]`."""

    arch: int
    case: int
    name: str
    shared_memory: int
    ptx: str
    cubin: bytes


def compile_launches(op, cases, archs=(80, 89, 90, 100)):
    """Every kernel that the op named `op` launches for `cases`; asserts that each fits its card."""
    layouts = [
        case._replace(tensors=[*map(_layout, case.tensors)], out=_layout(case.out))
        for case in cases
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exchange")
        path.write_bytes(pickle.dumps((op, layouts, archs)))
        code = f"from support import triton_compile; triton_compile._serve({str(path)!r})"
        run_python(code, TRITON_INTERPRET=None, TRITON_STORE_BINARY_ONLY=None)
        kernels = pickle.loads(path.read_bytes())
    launched = {(kernel.arch, kernel.case) for kernel in kernels}
    assert len(launched) == len(archs) * len(cases), "a case launched no kernel"
    for kernel in kernels:
        assert kernel.shared_memory <= CARDS[kernel.arch].shared_memory, kernel[:4]
    return kernels


def _layout(t):
    return (
        None if t is None else (tuple(t.shape), t.stride(), t.storage_offset(), t.dtype, t.is_neg())
    )


def _tensor(layout):
    if layout is None:
        return None
    shape, strides, offset, dtype, negated = layout
    extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(shape, strides, strict=True))
    tensor = torch.empty(offset + extent, dtype=dtype).as_strided(shape, strides, offset)
    return torch._neg_view(tensor) if negated else tensor


class _Driver:
    """Stands in for Triton's driver, with one device for each architecture."""

    def __init__(self, arch):
        self._arch = arch

    def get_current_device(self):
        return self._arch

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._arch, 32)


def _serve(path):
    from triton.compiler import CompiledKernel
    from triton.runtime import driver

    launched = []

    def load(kernel):
        kernel._run = lambda *arguments: launched.append(kernel)

    CompiledKernel._init_handles = load

    name, cases, archs = pickle.loads(Path(path).read_bytes())
    op, kernels = next(each for each in ALL if each.name == name), []
    for arch in archs:
        driver.set_active(_Driver(arch))
        for index, case in enumerate(cases):
            call = Call.bind(op, [*map(_tensor, case.tensors)], case.options or {})
            out = _tensor(case.out) if case.out else op.pack([*map(allocate, call.results())])
            launch = prepare(op, call.describe(out), CARDS[arch], case.config)
            launch(out, *call.tensors.values(), **call.options)
            for kernel in dict.fromkeys(launched):
                assert (kernel.metadata.tmem_size or 0) <= _TENSOR_MEMORY_COLUMNS, (arch, index)
                code = kernel.asm["ptx"], kernel.asm["cubin"]
                kernels.append(Kernel(arch, index, kernel.name, kernel.metadata.shared, *code))
            launched.clear()
    Path(path).write_bytes(pickle.dumps(kernels))
