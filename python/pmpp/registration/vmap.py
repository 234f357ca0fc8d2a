"""The kernel that runs a whole `vmap` batch as one call."""

from dataclasses import replace
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Op
from pmpp.core.rules import Rules
from pmpp.registration import autocast
from pmpp.torch_private.transforms import Batch


def kernel(op: Op, rules: Rules, /, *args: torch.Tensor | None, **kwargs: Any) -> Any:
    call = Call.bind(op, args, kwargs)
    device_type = next(iter(call.present()))[1].device.type
    if rules.autocast and device_type in autocast.KEYS and torch.is_autocast_enabled(device_type):
        # The dispatcher would apply autocast after the check, which needs the lowered dtypes.
        return autocast.kernel(op, rules.autocast, device_type, *args, **kwargs)
    # Checked as one sample: the batch axis could make a bad call look like a good one.
    result = call.check()
    with Batch() as level:
        unwrapped = {name: level.unwrap(tensor) for name, tensor in call.present()}
        batches = {name: samples for name, samples in unwrapped.items() if samples is not None}
        if not batches:
            return call.again()
        if rules.batch is None:
            raise NotImplementedError(f"pmpp.{op.name} does not support vmap")
        batch = rules.batch(replace(call, tensors={**call.tensors, **batches}), batches, result)
    return op.pack([*map(level.wrap, op.unpack(batch))])
