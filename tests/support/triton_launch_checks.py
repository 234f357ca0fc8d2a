"""Triton's real kernels, compiled for a card, get the same parameters from C++ as from Python.

test_binding.py runs this in its own process, with no interpreter. No kernel runs: stand-ins for
Triton's launcher and for the driver write down what each launch is given.
"""

import ctypes
import functools
import itertools
import logging
import os
import re
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from pmpp import catalog
from pmpp.core import backends
from pmpp.core.op import Op, Result
from pmpp.core.overlap import span
from pmpp.core.triton import Triton
from pmpp.registration import eager, launches
from support.triton_calls import CALLS, python_files_run_by
from support.triton_compile import CARDS, _Driver

LIBRARY = os.environ["PMPP_TEST_LIBRARY"]
torch.ops.load_library(LIBRARY)
SEEN, KERNELS = [], {}
_names = (f"_test_{index}" for index in itertools.count())
_WORDS = ctypes.POINTER(ctypes.c_void_p)
_U32, _U64 = ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_uint64)
_MAP_BYTES = 128


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = [
        *(("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint)),
        *(("stream", ctypes.c_void_p), ("attributes", ctypes.c_void_p), ("pdl", ctypes.c_uint)),
    ]


def driver_function(name, *types):
    def install(function):
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *given: function(*given) or 0)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(LIBRARY), f"{name}_stand_in")
        slot.value = ctypes.cast(callback, ctypes.c_void_p).value
        return callback

    return install


def tensor_map(address, kind, swizzle, sizes, strides, box):
    words = [kind, swizzle, *sizes, *strides, *box]
    return struct.pack(f"q{len(words)}q", address, *words).ljust(_MAP_BYTES, b"\0")


@driver_function(
    "cuTensorMapEncodeTiled",
    *(ctypes.c_void_p, ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, _U64, _U64, _U32, _U32),
    *(ctypes.c_int,) * 4,
)
def encode(target, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
    fields = tensor_map(address, kind, swizzle, sizes[:rank], strides[: rank - 1], box[:rank])
    ctypes.memmove(target, fields, _MAP_BYTES)


def encode_for_triton(address, swizzle, itemsize, kind, box, sizes, strides, padding):
    strides = [itemsize * stride for stride in strides[-2::-1]]
    return tensor_map(address, kind, swizzle, sizes[::-1], strides, box[::-1])


def parameter_bytes(compiled):
    head = re.search(r"\.entry [^(]*\(([^)]*)\)", compiled.asm["ptx"])[1]
    found = re.findall(r"\.param .*?\.[bufs](\d+) .*?(?:\[(\d+)\])?,?$", head, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


@driver_function("cuLaunchKernelEx", ctypes.POINTER(Config), ctypes.c_void_p, _WORDS, _WORDS)
def launch_from_cpp(config, function, words, extra):
    compiled, config = KERNELS[function], config[0]
    values = [ctypes.string_at(words[i], size) for i, size in enumerate(parameter_bytes(compiled))]
    shape = tuple(config.grid), config.block[0], config.shared, bool(config.pdl)
    SEEN.append(("C++", compiled, shape, values))


def flattened(kinds, values):
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from flattened(kind, value)
        elif kind.startswith("tensordesc"):
            yield value
        elif kind.startswith("*"):
            yield value.data_ptr()
        elif kind != "constexpr":
            yield struct.pack("f", value) if kind == "fp32" else value


def launch_from_python(compiled, *given):
    metadata, values = compiled.metadata, []
    formats = iter(metadata.tensordesc_meta or ())
    for value in (*flattened(compiled.src.signature.values(), given[9:]), 0, 0):
        if hasattr(value, "block_shape"):
            # Triton expands the descriptor. Newer versions take a third, unused argument.
            expand = triton.backends.nvidia.driver.make_tensordesc_arg
            values += expand(*(value, next(formats), None)[: expand.__code__.co_argcount])
        else:
            values.append(value)
    values = [
        value if isinstance(value, bytes) else value.to_bytes(size, "little", signed=True)
        for value, size in zip(values, parameter_bytes(compiled), strict=True)
    ]
    shape = given[:3], 32 * metadata.num_warps, metadata.shared, metadata.launch_pdl
    SEEN.append(("Python", compiled, shape, values))


def load(compiled):
    compiled.function = id(compiled)
    compiled._run = functools.partial(launch_from_python, compiled)
    KERNELS[id(compiled)] = compiled


@pytest.fixture
def register(monkeypatch):
    """Gives a function that registers a fresh copy of an op, for a card of some architecture."""
    monkeypatch.setattr(eager, "BINDING_KEY", torch.DispatchKey.CPU)
    monkeypatch.setattr(backends, "choose", lambda *_: "triton")
    monkeypatch.setattr(backends, "_runs_on", lambda *_: True)
    monkeypatch.setattr(backends, "load_bindings", lambda *_: True)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", load)

    def register(op, arch=90):
        driver = _Driver(arch)
        driver.utils = SimpleNamespace(fill_tma_descriptor=encode_for_triton)
        driver.utils.fill_tma_descriptor_tiled = encode_for_triton  # Its name after Triton 3.6.
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(launches, "card_of", lambda device: CARDS[arch])
        copy = replace(op, name=next(_names), rules=None)
        catalog.library.register(copy)
        return getattr(torch.ops.pmpp, copy.name).default

    return register


def launches_of(op, tensors, options, monkeypatch):
    """Each launch of a call, with every address replaced by the tensor that it points into."""
    scratch, new_empty = [], torch.Tensor.new_empty
    SEEN.clear()
    with monkeypatch.context() as patch:
        keep = lambda *args, **kwargs: scratch.append(new_empty(*args, **kwargs)) or scratch[-1]  # noqa: E731
        patch.setattr(torch.Tensor, "new_empty", keep)
        results = op(*tensors, **options)
    known = [*(results if isinstance(results, tuple) else [results]), *tensors]
    regions = {}

    def named(value):
        address = int.from_bytes(value[:8], "little")
        if len(value) < 8 or address < 1 << 40 or address >> 48:
            return value
        for index, tensor in enumerate(known):
            if tensor is not None and 0 <= address - tensor.data_ptr() < span(tensor):
                return index, address - tensor.data_ptr(), value[8:]
        return "scratch", regions.setdefault(address, len(regions)), address % 64, value[8:]

    found = [(compiled, shape, [*map(named, values)]) for _, compiled, shape, values in SEEN]
    return {side for side, *_ in SEEN}, found, [*regions], [span(each) for each in scratch]


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", CALLS)
def test_cpp_gives_the_kernels_what_python_gives_them(name, arch, register, monkeypatch):
    op, tensors, options = CALLS[name]("cpu")
    call = register(op, arch)
    sides, expected, _, sizes = launches_of(call, tensors, options, monkeypatch)
    assert sides == {"Python"}
    sides, found, starts, _ = launches_of(call, tensors, options, monkeypatch)
    assert sides == {"C++"} and found == expected
    gaps = [later - start for start, later in itertools.pairwise(sorted(starts))]
    assert len(starts) == len(sizes) and all(map(int.__ge__, gaps, sizes))
    assert python_files_run_by(lambda: call(*tensors, **options)) == set()
    if "TMA" in name:
        assert any(len(value) == _MAP_BYTES for value in SEEN[-1][3]) == (arch == 90)


def test_every_op_with_triton_kernels_has_a_call():
    called = {make("cpu")[0].name for make in CALLS.values()}
    assert {op.name for op in catalog.ALL if op.triton} - called == {"_matmul_activated"}


def test_a_launch_made_of_other_ops_stays_in_python_and_they_do_not(register, caplog):
    call = register(next(op for op in catalog.ALL if op.name == "_matmul_activated"))
    x = torch.ones(64, 64, dtype=torch.float16)
    with caplog.at_level(logging.INFO, "pmpp"):
        for _ in range(3):
            call(x, x, None, activation="relu", backend="triton")
    assert SEEN[-1][0] == "C++" and len(caplog.messages) == 1


@pytest.mark.parametrize(("dtype", "form"), [(torch.float16, "f"), (torch.float64, "d")])
def test_a_new_float_reaches_a_kernel_with_no_new_plan(register, dtype, form):
    add, x = register(catalog.OPS["vadd"]), torch.ones(64, dtype=dtype)
    add(x, x, alpha=0.5), add(x, x, alpha=0.5)
    assert python_files_run_by(lambda: add(x, x, alpha=0.3)) == set()
    assert SEEN[-1][3][3].startswith(struct.pack(form, 0.3))


@triton.jit
def scale_kernel(out, x, scale):
    tl.store(out, tl.load(x) * scale)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda x, scale: (torch.zeros(4), scale), "neither an argument nor"),
        (lambda x, scale: (x.clone(), scale), "uses `clone`"),
        (lambda x, scale: (torch.abs(x), scale), "computes with"),
        (lambda x, scale: (x, 2 * scale), "computes with"),
        (lambda x, scale: (x, 1.0 if scale == 2 else scale), "computes with"),
    ],
)
def test_a_launch_that_no_plan_can_repeat_stays_in_python(register, caplog, arguments, reason):
    def launch(out, x, scale):
        scale_kernel[(1,)](out, *arguments(x, scale))

    check = lambda x, scale: Result((1,), (1,), x.dtype, x.device)  # noqa: E731
    op = Op("", "Tensor x", check, None, lambda *_, scale: (), options="float scale")
    call = register(replace(op, triton=lambda: Triton(lambda problem, card: launch)))
    SEEN.clear()
    with caplog.at_level(logging.INFO, "pmpp"):
        for size in 4, 4, 5, 5:
            call(torch.ones(size), scale=2.0)
    assert [side for side, *_ in SEEN] == ["Python"] * 4
    (message,) = caplog.messages
    assert reason in message


def test_a_fault_in_recording_is_raised(register, monkeypatch):
    op, tensors, options = CALLS["vadd"]("cpu")
    call = register(op)
    call(*tensors, **options)
    monkeypatch.setattr("pmpp.registration.triton_recorder._load", None)
    with pytest.raises(TypeError):
        call(*tensors, **options)


def test_the_log_names_each_new_plans_kernels_and_tiling(register, caplog):
    op, tensors, options = CALLS["matmul with TMA"]("cpu")
    call = register(op)
    with caplog.at_level(logging.DEBUG, "pmpp"):
        for _ in range(4):
            call(*tensors, **options)
    from_python, from_cpp = caplog.messages
    assert from_python == from_cpp and re.search(r"matmul_kernel .*BLOCK_M=\d+", from_cpp)
