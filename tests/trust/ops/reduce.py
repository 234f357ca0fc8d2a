"""Random cases of the invariance mode's reductions, against fp64 and in another layout."""

import torch
from support import assert_same_bits
from support.matmul import DTYPES, normal
from support.reduce import ORACLES, PARAMETERS

from pmpp.problems.reduce import ELEMENTWISE
from trust import calls
from trust.trial import Bounds, Trial


def _draw(draws):
    kind = draws.choice(list(ORACLES))
    limits = [(300, 60), (300, 60), (5000, 9)] + [(300_000, 2)] * draws.on_gpu
    longest, rows = draws.choices(limits, [9, 9, 9, 2][: len(limits)])[0]
    shape = [draws.randint(1, most) for most in (rows, 3, 2)[: draws.choice([0, 1, 1, 2, 3])]]
    dim = draws.choice([len(shape), draws.randint(0, len(shape))])
    shape.insert(dim, max(draws.size(longest), 2))
    options = {"kind": kind, "dim": dim, "parameter": PARAMETERS.get(kind, 0.0)}
    if kind not in ELEMENTWISE and draws.chance(0.4):
        options["dim"] = draws.randint(0, dim)
        options["axes"] = draws.randint(dim + 1, len(shape)) - options["dim"]
    options |= {"keepdim": draws.chance(0.3), "widen": draws.chance(0.6)}
    x = draws.input(shape, draws.choice(DTYPES))
    return {"inputs": (x,), "out": None, "options": options}


def _judge(case, result, x):
    kind, dim = case.options["kind"], case.options["dim"]
    last = dim + case.options.get("axes", 1) - 1
    x = x.flatten(dim, last)
    exact = ORACLES[kind](x.double(), dim)
    if kind in ("sum", "nansum", "mean", "cumsum"):  # Terms may cancel.
        scale = ORACLES[kind](x.double().abs(), dim)
    else:  # In these, the error in a centre or a logarithm does not shrink with the result.
        scale = exact.abs() + (kind in ("var", "std", "logsumexp", "log_softmax"))
    if case.options.get("keepdim") and kind not in ELEMENTWISE:
        ones = (*[slice(None)] * dim, *[None] * (last + 1 - dim))
        exact, scale = exact[ones], scale[ones]
    Bounds(exact, 4e-6 * scale).check(
        result, torch.float32 if case.options.get("widen") else x.dtype
    )


def _promises(case, memory, result, device):
    (x,), _ = memory.place(device)
    dim = case.options["dim"]
    in_rows = x.movedim(dim, -1).clone(memory_format=torch.contiguous_format).movedim(-1, dim)
    assert_same_bits(result, calls.call(case, [in_rows], None))


def _values(case, count, dtype):
    values = normal(count, dtype=dtype, device="cpu")
    # A prefix sum starts at a row's first value other than zero.
    is_sparse = case.options["kind"] in ("cumsum", "norm0") and case.seed % 2
    return values * (torch.rand(count) < 0.05) if is_sparse else values


TRIALS = {"_reduce": Trial(_draw, _judge, _values, _promises)}
