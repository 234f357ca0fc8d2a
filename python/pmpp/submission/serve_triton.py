"""`custom_kernel` for the Triton back end."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton

from pmpp.core import context
from pmpp.core.card import card_of
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.submission.contract import Contract

#: The most signatures whose launches are cached.
CAPACITY = 1024

Data = Sequence[torch.Tensor]


def serve(
    contract: Contract, describe: Callable[..., Any], prepare: Callable[..., Any]
) -> Callable[[Data], torch.Tensor]:
    device_type = "cpu" if triton.knobs.runtime.interpret else "cuda"
    launches: dict[Hashable, Callable[..., None]] = {}
    arguments, options = contract.arguments, contract.options

    def prepare_for(data: Data) -> Callable[..., None]:
        contract.check(data, device_type)
        if data[-1].numel() == 0:
            return lambda *tensors, **options: None
        return prepare(describe(*arguments(data), **options), card_of(data[-1].device))

    def custom_kernel(data: Data) -> torch.Tensor:
        try:
            key = _signature(data)
        except Exception:
            contract.check(data, device_type)  # It can say what is wrong.
            raise
        launch = launches.get(key)
        if launch is None:
            if len(launches) >= CAPACITY:
                launches.clear()
            launch = launches[key] = prepare_for(data)
        out = data[-1]
        with _on_device(out.get_device()):
            launch(*arguments(data), **options)
        return out

    return custom_kernel


def _signature(data: Data) -> Hashable:
    """All that the checks and the launch depend on."""
    start, written = data[-1].data_ptr(), data[-1].nbytes
    key: list[Hashable] = [type(data)]
    for t in data:
        address = t.data_ptr()
        overlap = address - start if -t.nbytes < address - start < written else None
        key += type(t), t.shape, t.dtype, t.device, t.is_contiguous(), t.is_neg()
        key += address % VECTOR_BYTES, overlap
    return tuple(key)


def _on_device(index: int) -> contextlib.AbstractContextManager[Any]:
    if index >= 0:
        context.bind(index)
    if index < 0 or index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(index)
