"""What the compiler's stages are doing, which they tell no custom op."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The mode that every op passes, below autograd, on its way into a compiled graph.
TracingMode = FunctionalTensorMode

#: The dispatch key at which `torch.jit.trace` records ops. `torch.DispatchKey` lacks it.
TRACER = torch._C._dispatch_key_parse("Tracer")

#: Asserts in the traced graph a condition that depends on data. It is documented under this name.
check_when_run = torch._check


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps Dynamo out of `function` and all that it calls.

    `torch.compiler.disable` would import Dynamo, which takes seconds. This spares only compile time
    and warnings, so a torch that names these differently must not fail to import pmpp.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_recording() -> bool:
    """Whether `make_fx` is writing a graph. The public getter's module takes long to import."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_packaging() -> bool:
    """Whether AOTInductor is the one tracing."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True
