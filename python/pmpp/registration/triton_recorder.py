"""Records a Triton back end's launches as a plan, which `csrc/bindings/triton.cpp` then runs."""

import enum
import functools
import logging
import re
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from pmpp.core.call import Call
from pmpp.core.geometry import misalignment
from pmpp.core.plan import RESULTS, Buffer, Plan, Settings, Step
from pmpp.core.stand_ins import FloatOption, Pointer, Scratch, Unrecordable
from pmpp.core.triton import Kernel
from pmpp.torch_private.dispatch import parse_arguments

#: Triton appends two parameters to each kernel, for scratch memory that ours never ask for.
_SCRATCH_PARAMETERS = 2
#: Triton launches a kernel that needs more shared memory than this with an extra attribute.
_MOST_SHARED_BYTES = 228 << 10
#: An int64 that Triton specialises in no way: it is not 1, and no multiple of 16.
_ANY_INT64 = (1 << 40) + 1

_LOGGER = logging.getLogger("pmpp")
_intercepting = threading.RLock()


class Source(enum.IntEnum):
    """Where a kernel parameter's value comes from. As in `csrc/bindings/triton.cpp`."""

    LITERAL = 0
    BUFFER = 1
    FLOAT32 = 2
    FLOAT64 = 3
    TENSOR_MAP = 4


def record(call: Call, kernel: Kernel, out: Any) -> Plan | None:
    """The plan of `kernel`'s launches, or None if only Python can make them.

    The kernels are compiled and loaded on the current device, and none is run.
    """
    scratch, thread = Scratch(), threading.get_ident()
    steps: list[Step] = []

    def pointer(name: str, tensor: torch.Tensor | None) -> Pointer | None:
        if tensor is None:
            return None
        return Pointer(Buffer(name), tensor.dtype, misalignment(tensor), scratch)

    def intercept(jitted: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return run(jitted, *args, **kwargs)
        steps.append(_step(call, run, jitted, *args, **kwargs))
        return None

    results = call.op.pack([*map(pointer, RESULTS, call.op.unpack(out))])
    tensors = [pointer(*each) for each in call.tensors.items()]
    options = dict(call.options)
    for index, name in enumerate(_scalar_options(call.op.arguments)):
        if type(options[name]) is float:
            options[name] = FloatOption(index)

    # Triton has no hook that both sees a launch's arguments and can keep it from running.
    with _intercepting:
        run, JITFunction.run = JITFunction.run, intercept
        try:
            if triton.knobs.runtime.interpret:
                raise Unrecordable("TRITON_INTERPRET is set")
            kernel(results, *tensors, **options)
        except Unrecordable as reason:
            _log_once(call.op.name, str(reason))
            return None
        finally:
            JITFunction.run = run
    return Plan(steps, scratch.bytes)


@functools.cache
def _scalar_options(arguments: str) -> list[str]:
    """The names of a schema's `float` and `Scalar` options, in the order that steps get them."""
    kinds = ("float", "number", "Optional[float]", "Optional[number]")
    return [each.name for each in parse_arguments(arguments) if str(each.type) in kinds]


@functools.cache
def _log_once(op: str, reason: str) -> None:
    _LOGGER.info("pmpp.%s: Python launches a Triton kernel, which is slower, since %s", op, reason)


def _step(
    call: Call, run: Callable[..., Any], jitted: Any, /, *args: Any, grid: Any, **kwargs: Any
) -> Step:
    """The step for one `jitted[grid](*args, **kwargs)`. `run` is Triton's own `JITFunction.run`."""
    kwargs["warmup"] = True  # Triton then compiles the kernel, and does not launch it.
    examples = {name: _example(value) for name, value in kwargs.items()}
    compiled = run(jitted, *map(_example, args), grid=None, **examples)
    arguments = {each.name: each.default for each in jitted.params}
    arguments.update(zip(jitted.arg_names, args, strict=False), **kwargs)
    grid, metadata = grid(arguments) if callable(grid) else grid, compiled.metadata
    if _LOGGER.isEnabledFor(logging.DEBUG):
        tiling = {each.name: arguments[each.name] for each in jitted.params if each.is_constexpr}
        tiling |= {"grid": grid, "num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
        settings = " ".join(f"{name}={value}" for name, value in tiling.items())
        _LOGGER.debug("%s: Triton kernel %s %s", call, compiled.name, settings)

    expected, parameters = _load(compiled), _Parameters(metadata.tensordesc_meta or ())
    for name, kind in compiled.src.signature.items():
        parameters.add(kind, arguments[name])
    for _ in range(_SCRATCH_PARAMETERS):
        parameters.add("i64", 0)
    if len(parameters.values) != expected:
        raise Unrecordable(f"{compiled.name} has parameters that its signature does not list")
    launch: Settings = {
        "function": compiled.function,
        "grid": (*grid, 1, 1)[:3],
        "warps": metadata.num_warps,
        "shared_bytes": metadata.shared,
        "pdl": metadata.launch_pdl,
    }
    return Step("triton", parameters.buffers, {**launch, **parameters.settings()})


def _example(value: Any) -> Any:
    """What Triton compiles for in place of `value`. It takes a `Pointer` for a tensor."""
    if type(value) is FloatOption:
        return 1.0 if value.bits_of is None else _ANY_INT64
    return tuple(map(_example, value)) if type(value) is tuple else value


@functools.cache  # This holds on to the kernel, which Triton would otherwise unload.
def _load(compiled: Any) -> int:
    """Loads a kernel that needs only an ordinary launch, and counts the parameters in its PTX."""
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise Unrecordable(f"{compiled.name} takes memory from Triton's own allocator")
    is_oversized = metadata.shared > _MOST_SHARED_BYTES
    if metadata.launch_cooperative_grid or metadata.num_ctas != 1 or is_oversized:
        raise Unrecordable(f"{compiled.name} needs a launch attribute other than PDL")
    compiled._init_handles()  # Its `run` would not load it while another thread has begun to.
    if not (head := re.search(r"\.entry [^(]*\(([^)]*)\)", compiled.asm.get("ptx", ""))):
        raise Unrecordable(f"Triton has not kept the PTX of {compiled.name}")
    return head[1].count(".param ")


class _Parameters:
    """A compiled kernel's parameters, flattened as Triton's own launcher flattens them."""

    def __init__(self, descriptor_formats: Sequence[dict[str, Any]]) -> None:
        self._formats = descriptor_formats
        self._sources: list[int] = []
        self._descriptors: list[tuple[int, list[int]]] = []
        self.values: list[int] = []
        self.buffers: list[Buffer] = []

    def settings(self) -> Settings:
        return {
            "sources": self._sources,
            "values": self.values,
            "descriptor_buffers": [buffer for buffer, _ in self._descriptors],
            **{f"descriptor{i}": fields for i, (_, fields) in enumerate(self._descriptors)},
        }

    def add(self, kind: Any, value: Any) -> None:
        """Adds an argument to which Triton gave the type `kind`."""
        if kind == "constexpr":
            if isinstance(value, FloatOption):
                raise Unrecordable("a float option is compiled into the kernel")
        elif isinstance(kind, tuple):
            for each in zip(kind, value, strict=True):
                self.add(*each)
        elif isinstance(value, int) and kind in ("i32", "i64", "u32", "i1", "u1"):
            self._append(Source.LITERAL, value)
        elif kind.startswith("*"):
            self._append(Source.BUFFER, self._buffer(value))
        elif isinstance(value, TensorDescriptor):
            self._add_descriptor(value)
        elif isinstance(value, FloatOption) and (value.bits_of or kind in ("fp32", "fp64")):
            is_double = value.bits_of == torch.float64 or kind == "fp64"
            self._append(Source.FLOAT64 if is_double else Source.FLOAT32, value.index)
        elif kind in ("fp32", "fp64"):
            real, integer = ("f", "i") if kind == "fp32" else ("d", "q")
            self._append(Source.LITERAL, struct.unpack(integer, struct.pack(real, value))[0])
        else:
            raise Unrecordable(f"a kernel takes an argument of type {kind}")

    def _append(self, source: Source, value: int) -> None:
        self._sources.append(int(source))
        self.values.append(value)

    def _buffer(self, tensor: object) -> int:
        if not isinstance(tensor, Pointer):
            raise Unrecordable("a tensor is neither an argument nor from an argument's new_empty")
        self.buffers.append(tensor.buffer)
        return len(self.buffers) - 1

    def _add_descriptor(self, descriptor: Any) -> None:
        """The kernel takes the tensor map, and then the descriptor's sizes and strides."""
        is_plain = descriptor.padding == "zero" and not vars(descriptor).get("round_f32_to_tf32")
        if not (self._formats and is_plain):
            raise Unrecordable("a tensor descriptor is no plain TMA descriptor")
        form = self._formats[len(self._descriptors)]
        fields = [TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]], form["swizzle"]]
        axes = zip(descriptor.shape, descriptor.strides, form["block_size"], strict=True)
        for size, stride, box in reversed([*axes]):
            fields += size, stride * form["elem_size"], box
        self._append(Source.TENSOR_MAP, len(self._descriptors))
        self._descriptors.append((self._buffer(descriptor.base), fields))
        for value in (*descriptor.shape, *descriptor.strides):
            self._append(Source.LITERAL, value)
