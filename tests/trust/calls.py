"""Makes a case's call, and checks the memory around its result."""

import functools

import torch
from support.forced import planned_by
from support.matmul import fp32_precision

import pmpp
from pmpp.core.op import allocate
from pmpp.gemm import select
from trust.cases import OPS, Memory


def precision_of(case):
    return fp32_precision("tf32" if case.tf32 else "ieee")


def cuda_plan(case, problem=None):
    """The plan for a case that names its card. Only a dense product's tiling can be forced."""
    with precision_of(case):
        problem = problem or case.problem()
        if case.forced is None:
            return OPS[case.op].cuda(problem, case.card)
        return select.plan(problem, case.card, case.forced, stores_aux=case.op != "matmul")


def call(case, tensors, out):
    """As a user would, unless the case names a card to plan for."""
    op = OPS[case.op]
    with precision_of(case):
        if case.card is None:
            function = getattr(pmpp if op.is_public else torch.ops.pmpp, op.name)
        elif case.backend == "cuda":
            function = planned_by(op, lambda problem, card: cuda_plan(case, problem))
        else:
            return _launch_triton(case, tensors, out)
        given = {} if out is None else {"out": out}
        return function(*tensors, **case.options, backend=case.backend, **given)


def _launch_triton(case, tensors, out):
    op = OPS[case.op]
    if out is None:
        device, results = tensors[0].device, op.unpack(case.meta()[1])
        out = op.pack([allocate((x.shape, x.stride(), x.dtype, device)) for x in results])
    forced = () if case.forced is None else (case.forced,)
    launch = op.triton().prepare(case.problem(tensors, out), case.card, *forced)
    launch(out, *tensors, **case.options)
    return out


def memory_for(case, values, guarded=True):
    torch.default_generator.manual_seed(case.seed)
    return Memory(case, functools.partial(values, case), guarded)


def run(case, memory, device):
    """The result or results, on the CPU. Asserts that nothing else was written."""
    tensors, out = memory.place(device)
    result = call(case, tensors, out)
    written = memory.collect()
    if out is None:
        return OPS[case.op].pack([each.cpu() for each in OPS[case.op].unpack(result)])
    assert result is out, "out was not returned"
    return written
