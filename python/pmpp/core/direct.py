"""Spares a plain call on the CPU its trip through the dispatcher, which can outlast its work."""

import torch

from pmpp.core.op import Op
from pmpp.torch_private.dispatch import is_watched_on_cpu
from pmpp.torch_private.graphs import is_intercepted
from pmpp.torch_private.tensors import ORDINARY

#: By name, the ops for which "auto" is known to mean the formula on the CPU.
ON_FORMULA: dict[str, Op] = {}


def run_directly(name: str, *tensors: torch.Tensor) -> torch.Tensor | None:
    """The result of the op's `shortcut`, if that is all the dispatcher would run, or None."""
    if torch.compiler.is_compiling() or not (op := ON_FORMULA.get(name)):
        return None
    for each in tensors:
        if type(each) not in ORDINARY or not each.is_cpu:
            return None
        if each.layout is not torch.strided or each.is_nested:
            return None
        if each.requires_grad and torch.is_grad_enabled():
            return None
    if op.shortcut is None or is_intercepted() or is_watched_on_cpu():
        return None
    return op.shortcut(*tensors)
