"""Tells torch's FLOP counter what an op costs; it would otherwise count nothing."""

from collections.abc import Callable
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.op import Op, Result


def register(op: Op, flops: Callable[[Call, Result], int]) -> None:
    from torch.utils.flop_counter import register_flop_formula  # Slow to import.

    def count(*args: Any, out_val: Any = None, out: Any = None, **kwargs: Any) -> int:
        call = Call.bind(op, args, kwargs)
        return flops(call, call.check())

    names = (op.name, f"_{op.name}_into") if op.has_out else (op.name,)
    packets = [getattr(torch.ops.pmpp, name) for name in names]
    register_flop_formula(packets, get_raw=True)(count)
