"""`torch.onnx.export` gets an op's formula, since no ONNX runtime has pmpp's kernels."""

import sys
from functools import partial
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Op
from pmpp.torch_private.tracers import TRACER, TracingMode


def is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def register(op: Op, library: torch.library.Library) -> None:
    """Covers what `tracing.functionalize` does not: `out=`, and the TorchScript exporter."""
    if op.has_out:
        into = f"pmpp::_{op.name}_into"
        torch.library.register_torch_dispatch(into, TracingMode, partial(_write, op), lib=library)
    record = torch.library.get_kernel(f"pmpp::{op.name}", TRACER)
    library.impl(op.name, partial(_trace, op, record), "Tracer", with_keyset=True)


def _write(op: Op, mode: TracingMode, overload: Any, types: Any, args: Any, kwargs: Any) -> None:
    if not is_exporting():
        return mode.__torch_dispatch__(overload, types, args, kwargs)
    options = {name: value for name, value in kwargs.items() if name != "out"}
    with mode:
        kwargs["out"].copy_(Call.bind(op, args, options).again())


def _trace(op: Op, record: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_exporting():
        return record.call_boxed(keys, *args, **kwargs)
    return Call.bind(op, args, kwargs).formula()
