"""Plans a call for `csrc/bindings`, which asks once for each signature and caches the answer."""

import logging
from typing import Any

import torch

from pmpp.core import backends
from pmpp.core.call import Call
from pmpp.core.card import card_of
from pmpp.core.op import Op
from pmpp.core.plan import Plan
from pmpp.core.triton import Chooser
from pmpp.registration.launches import record_triton, triton_kernel

_LOGGER = logging.getLogger("pmpp")


def answer(
    op: Op,
    choose: Chooser | None,
    traced: bool,
    /,
    *args: torch.Tensor | None,
    out: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[str, bool]:
    """The plan's text, and whether to cache it. Refuses bad calls. `traced` is for `_<op>_into`.

    With an empty text, the bindings hand such calls back to the Python kernels.
    """
    call = Call.bind(op, args, kwargs)
    results = call.results(out)
    if out is not None and not traced:
        call.refuse_clash(out)
    elif out is not None and call.clash(out):
        return "", True

    device, backend = results[0].device, call.choose_backend(results)
    if backend not in ("cuda", "triton"):
        return "", True
    target = op.target(results, out)

    def prepare(name: str) -> tuple[Plan | None, bool]:
        if name == "cuda":
            return cuda_plan(call, target, device), True
        kernel, is_final = triton_kernel(call, target, device, choose)
        return record_triton(call, kernel, target, device), is_final

    plan, is_final = backends.first_that_serves(op, call.backend, backend, device, prepare)
    return "" if plan is None else plan.text(*results[0][:3], *results[1:]), is_final


def cuda_plan(call: Call, out: Any, device: torch.device) -> Plan:
    assert call.op.cuda is not None
    plan = call.op.cuda(call.describe(out), card_of(device))
    if _LOGGER.isEnabledFor(logging.DEBUG):
        for step in plan.steps:
            _LOGGER.debug("%s: CUDA kernel %s", call, step.line())
    return plan
