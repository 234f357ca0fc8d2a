"""Calls that Python serves, checked and prepared once for each signature."""

import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from pmpp.core import context
from pmpp.core.call import Call
from pmpp.core.card import card_of
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.core.op import Result, allocate
from pmpp.core.overlap import span
from pmpp.core.plan import Plan
from pmpp.core.triton import Chooser, Kernel
from pmpp.torch_private import devices
from pmpp.torch_private.tensors import is_view, shares_storage

#: The signatures kept for each op. The oldest is dropped, and prepared again if it returns.
CAPACITY = 1024

_LOGGER = logging.getLogger("pmpp")
_FLOAT32_MAX = torch.finfo(torch.float32).max

_Tensors = Sequence[torch.Tensor | None]


def signature(args: _Tensors, kwargs: Mapping[str, Any], out: torch.Tensor | None) -> Hashable:
    """What checks and problems may depend on, except overlap. `csrc/bindings` has the same."""
    key: list[Hashable] = []
    fp32 = False
    for t in (*args, out):
        if t is None:
            key.append(None)
        else:
            dtype, address = t.dtype, t.data_ptr() % VECTOR_BYTES
            key.append((t.shape, t.stride(), dtype, t.device, t.is_neg(), address))
            fp32 = fp32 or dtype is torch.float32
    for name, value in kwargs.items():
        if type(value) is float:
            fits = abs(value) <= _FLOAT32_MAX
            key.append((name, math.isfinite(value), fits, value == 0, value < 0))
        else:
            key.append((name, repr(value)))
    if fp32:
        key.append((devices.fp32_precision(), devices.convolution_precision()))
    return tuple(key)


class Launch:
    """A checked call, without its addresses and the values of its floats. It holds no tensor."""

    #: False if a later call should prepare again, because a capture has put off tuning.
    is_final = True

    def __init__(self, call: Call, results: Sequence[Result], out: torch.Tensor | None) -> None:
        self._op, self._results, self._defaults = call.op, results, call.options
        self._spans = [0 if t is None else span(t) for t in call.tensors.values()]
        self._out_span = 0 if out is None else span(out)

    def overlaps(self, args: _Tensors, out: torch.Tensor) -> Hashable:
        """The position and distance of each input whose addresses meet `out`'s; usually none."""
        start, found = out.data_ptr(), []
        for index, tensor in enumerate(args):
            if tensor is not None:
                distance = tensor.data_ptr() - start
                if -self._spans[index] < distance < self._out_span:
                    found.append((index, distance))
        return tuple(found)

    def __call__(self, args: _Tensors, kwargs: Mapping[str, Any], out: torch.Tensor | None) -> Any:
        options = self._defaults
        if kwargs:
            options = {**options, **kwargs}
            options.pop("backend", None)
        return self._run((*args, *(None,) * (len(self._spans) - len(args))), options, out)

    def _run(self, tensors: _Tensors, options: Mapping[str, Any], out: torch.Tensor | None) -> Any:
        raise NotImplementedError


class TritonLaunch(Launch):
    def __init__(
        self,
        call: Call,
        results: Sequence[Result],
        out: torch.Tensor | None,
        choose: Chooser | None,
    ) -> None:
        super().__init__(call, results, out)
        self._device = results[0].device
        target = self._op.target(self._results, out)
        self._kernel, self.is_final = triton_kernel(call, target, self._device, choose)
        if _LOGGER.isEnabledFor(logging.DEBUG):  # The recorder logs each kernel and its tiling.
            record_triton(call, self._kernel, target, self._device)

    def _run(self, tensors: _Tensors, options: Mapping[str, Any], out: torch.Tensor | None) -> Any:
        target = self._op.target(self._results, out)
        on_device(self._device, self._kernel, target, *tensors, **options)
        return target


class FormulaLaunch(Launch):
    def _run(self, tensors: _Tensors, options: Mapping[str, Any], out: torch.Tensor | None) -> Any:
        op = self._op
        value = op.evaluate(tensors, options, out)
        if out is not None:
            return out if value is out else out.copy_(value)
        if op.results == 1:
            return _laid_out(value, self._results[0], tensors)
        return tuple(_laid_out(*each, tensors) for each in zip(value, self._results, strict=True))


def _laid_out(value: torch.Tensor, result: Result, inputs: _Tensors) -> torch.Tensor:
    """A formula's value as a fresh tensor, laid out as the fake promises."""
    is_fit = value.stride() == tuple(result.strides) and value.dtype is result.dtype
    is_fit = is_fit and not (is_view(value) or value.is_neg() or value.storage_offset())
    for tensor in inputs:
        is_fit = is_fit and (tensor is None or not shares_storage(value, tensor))
    return value if is_fit else allocate(result).copy_(value)


def triton_kernel(
    call: Call, out: Any, device: torch.device, choose: Chooser | None
) -> tuple[Kernel, bool]:
    """The call's kernel, and whether later calls may keep it."""
    assert call.op.triton is not None
    triton, problem = call.op.triton(), call.describe(out)
    if choose is None or triton.space is None:
        return triton.prepare(problem, card_of(device)), True
    return on_device(device, choose, call.op, problem, out, [*call.tensors.values()], call.options)


def record_triton(call: Call, kernel: Kernel, out: Any, device: torch.device) -> Plan | None:
    """The kernel's launches as a plan for `csrc/bindings`, if a plan can repeat them."""
    from pmpp.registration.triton_recorder import record  # It imports Triton.

    return on_device(device, record, call, kernel, out)


def on_device(
    device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function` with `device` and its context current."""
    if device.index is None:
        return function(*args, **kwargs)
    previous = devices.enter(device.index)
    try:
        context.bind(device.index)
        return function(*args, **kwargs)
    finally:
        devices.leave(previous)
