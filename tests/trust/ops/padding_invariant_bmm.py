"""Random cases of the padding-invariant product, against fp64 and with zeros around its rows."""

import torch
from support import assert_same_bits
from support.matmul import DTYPES, normal
from torch.nn.functional import pad

from trust import calls
from trust.trial import Bounds, Trial


def _draw(draws):
    count, dtype = draws.randint(1, 3), draws.choice(draws.usable(DTYPES))
    m, n, k = map(draws.size, (140, 140, 300))
    inputs = draws.input([count, m, k], dtype), draws.input([count, k, n], dtype)
    return {"inputs": inputs, "out": None, "options": {"widen": draws.chance(0.6)}}


def _judge(case, result, a, b):
    slack = 2e-6 * (a.double().abs() @ b.double().abs())
    if a.dtype != torch.float32:
        # As in matmul, each term may lose a quarter unit of the running sum.
        slack = slack + a.shape[-1] * 2**-25 * (a.double() @ b.double()).abs()
    dtype = torch.float32 if case.options["widen"] else a.dtype
    Bounds(a.double() @ b.double(), slack).check(result, dtype)


def _promises(case, memory, result, device):
    (a, b), _ = memory.place(device)
    left = case.seed % 16
    around = left, 16 - left + -a.shape[2] % 16
    padded = pad(a, around).contiguous(), pad(b, (0, 0, *around), value=3.0).contiguous()
    assert_same_bits(result, calls.call(case, padded, None))


def _values(case, count, dtype):
    """Half are zero, so that rows start at many places."""
    return normal(count, dtype=dtype, device="cpu").relu()


TRIALS = {"_anchored_bmm": Trial(_draw, _judge, _values, _promises)}
