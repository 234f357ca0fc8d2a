"""Plans a call for `csrc/bindings`, which asks once for each signature and caches the answer."""

import logging
from typing import Any

import torch

from pmpp.core import backends
from pmpp.core.call import Call
from pmpp.core.card import card_of
from pmpp.core.errors import Unsupported
from pmpp.core.op import Op, allocate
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

    target = op.pack([*map(allocate, results)]) if out is None else out
    device, backend = results[0].device, call.choose_backend(results)
    plan, is_final = None, True
    refusals: dict[str, str] = {}
    while backend in ("cuda", "triton"):
        try:
            if backend == "cuda":
                plan = _cuda_plan(call, target, device)
            else:
                kernel, is_final = triton_kernel(call, target, device, choose)
                plan = record_triton(call, kernel, target, device)
            break
        except Unsupported as reason:
            refusals[backend] = str(reason)
        backend = backends.instead(op, call.backend, device, refusals)
    return "" if plan is None else plan.text(*results[0][:3], *results[1:]), is_final


def _cuda_plan(call: Call, out: Any, device: torch.device) -> Plan:
    assert call.op.cuda is not None
    plan = call.op.cuda(call.describe(out), card_of(device))
    if _LOGGER.isEnabledFor(logging.DEBUG):
        for step in plan.steps:
            _LOGGER.debug("%s: CUDA kernel %s", call, step.line())
    return plan
