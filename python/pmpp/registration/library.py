"""The schemas of an op's overloads, and which kernel serves each dispatch key."""

from collections.abc import Callable
from functools import partial

import torch
from torch.library import fallthrough_kernel

from pmpp.core.op import Op
from pmpp.core.rules import Rules
from pmpp.core.triton import Chooser
from pmpp.registration import (
    autocast,
    autograd,
    eager,
    flops,
    onnx,
    packaged,
    planning,
    tracing,
    vmap,
)
from pmpp.registration.after_import import after_import
from pmpp.torch_private.tracers import TracingMode, never_compile

LIBRARY = torch.library.Library("pmpp", "DEF")

# A result's strides follow its inputs', so Inductor has to keep those as they were traced.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)

# One kernel for all devices. It leaves the CUDA key empty, for `csrc/bindings` to take later.
_ANY_DEVICE = "CompositeExplicitAutograd"

# `_ANY_DEVICE` leaves these out, and the dispatcher's own error would name no argument.
_NESTED_KEYS = ("AutogradNestedTensor", "NestedTensorCPU", "NestedTensorCUDA")

# Where `.out` is rewritten: for whoever decomposes it, under `torch.func`, and ahead of autograd
# whenever a dispatch mode or subclass is involved. Plain eager calls meet none of these keys.
_TRACING_KEYS = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode", "PythonTLSSnapshot")

# After a graph break an op runs eagerly, and Dynamo would try to compile its Python kernel.
for _kernel in (
    *(eager.Kernels.default, eager.Kernels.out, eager.Kernels.into, planning.answer),
    *(autograd.Derivatives.kernel, tracing.out_body, vmap.kernel, autocast.kernel),
):
    never_compile(_kernel)


def register(op: Op, choose: Chooser | None = None) -> None:
    """Defines `torch.ops.pmpp.<op>` and its helpers. `choose` picks among Triton configs."""
    name, arguments = op.name, op.arguments
    if op.has_out:
        # `.out` comes first: the packet tries overloads in order, and a miss costs microseconds.
        LIBRARY.define(f"{name}.out({arguments}, Tensor(a!) out) -> Tensor(a!)", tags=_TAGS)
        LIBRARY.define(f"_{name}_into({arguments}, Tensor(a!) out) -> ()", tags=_TAGS)
    LIBRARY.define(f"{name}({arguments}) -> {op.returns}", tags=_TAGS)

    kernels = eager.Kernels(op, choose)
    _serve(op, name, kernels.default, kernels)
    _serve_plans(op, f"_{name}_plan", partial(planning.answer, op, choose, False))
    _register_rules(op, op.rules or Rules(), kernels)
    packaged.register(op, LIBRARY, _TAGS)
    torch.library.register_fake(f"pmpp::{name}", partial(tracing.fake, op), lib=LIBRARY)
    torch.library.register_torch_dispatch(
        f"pmpp::{name}", TracingMode, partial(tracing.functionalize, op), lib=LIBRARY
    )
    if op.has_out:
        _register_out(op, kernels)
        _serve_plans(op, f"_{name}_plan_into", partial(planning.answer, op, choose, True))
    after_import("torch.onnx", partial(onnx.register, op, LIBRARY))


def _register_out(op: Op, kernels: eager.Kernels) -> None:
    out, into = f"{op.name}.out", f"_{op.name}_into"
    for name, kernel in {out: kernels.out, into: kernels.into}.items():
        _serve(op, name, kernel, kernels)
        LIBRARY.impl(name, fallthrough_kernel, "Autograd")
    for key in _TRACING_KEYS:
        LIBRARY.impl(out, partial(tracing.out_body, op), key)
    torch.library.register_fake(f"pmpp::{into}", partial(tracing.fake_into, op), lib=LIBRARY)


def _serve(op: Op, name: str, kernel: Callable[..., object], kernels: eager.Kernels) -> None:
    LIBRARY.impl(name, kernel, _ANY_DEVICE)
    if op.reads_negation:
        LIBRARY.impl(name, fallthrough_kernel, "Negative")
    for key in _NESTED_KEYS:
        LIBRARY.impl(name, kernels.refuse, key)


def _serve_plans(op: Op, name: str, planner: Callable[..., object]) -> None:
    """Defines what `csrc/bindings` asks about a signature that it has not seen."""
    LIBRARY.define(f"{name}({op.arguments}, Tensor? out) -> (str, bool)")
    LIBRARY.impl(name, planner, _ANY_DEVICE)


def _register_rules(op: Op, rules: Rules, kernels: eager.Kernels) -> None:
    """Autograd, `vmap`, autocast, DTensor and the FLOP counter."""
    derivatives = autograd.Derivatives(op, rules, kernels.default)
    LIBRARY.impl(op.name, derivatives.kernel, "Autograd", with_keyset=True)
    LIBRARY.impl(op.name, partial(vmap.kernel, op, rules), "FuncTorchBatched")
    if rules.autocast is not None:
        for device_type, key in autocast.KEYS.items():
            LIBRARY.impl(op.name, partial(autocast.kernel, op, rules.autocast, device_type), key)
    if rules.shardings is not None:
        after_import("torch.distributed.tensor", partial(_register_shardings, op, rules))
    if rules.flops is not None:
        after_import("torch.utils.flop_counter", partial(flops.register, op, rules.flops))


def _register_shardings(op: Op, rules: Rules) -> None:
    from pmpp.registration import sharding

    sharding.register(op, rules)
