"""The kernel that lowers an op's arguments to autocast's dtype."""

from collections.abc import Callable
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Op
from pmpp.torch_private.dispatch import no_autocast, parse_arguments

#: The dispatch key for each type of device.
KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

#: Autocast leaves fp64 and integers alone. In the order of `csrc/bindings/autocast.h`.
_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)


def table(op: Op) -> list[int]:
    """The op's rule for `csrc/bindings`: for each tensor, a bit for each dtype that is lowered."""
    if op.rules is None or (lowers := op.rules.autocast) is None:
        return []
    names = [each.name for each in parse_arguments(op.tensors)]
    return [sum(lowers(name, d) << bit for bit, d in enumerate(_ELIGIBLE)) for name in names]


def kernel(
    op: Op,
    lowers: Callable[[str, torch.dtype], bool],
    device_type: str,
    /,
    *args: torch.Tensor | None,
    **kwargs: Any,
) -> Any:
    call = Call.bind(op, args, kwargs)
    dtype = torch.get_autocast_dtype(device_type)
    with no_autocast():
        lowered = {
            name: tensor.to(dtype)
            for name, tensor in call.present()
            if tensor.dtype in _ELIGIBLE and lowers(name, tensor.dtype)
        }
        tensors = {**call.tensors, **lowered}
        return getattr(torch.ops.pmpp, op.name).default(*tensors.values(), **kwargs)
