"""Random cases of the sums at indices, against fp64 and with their terms in another order."""

import math

import torch
from support import assert_same_bits
from support.matmul import DTYPES, normal

from trust import calls
from trust.cases import Layout
from trust.trial import Bounds, Trial, with_specials


def _draw(draws):
    dtype, rank = draws.choice(draws.usable(DTYPES)), draws.randint(1, 3)
    dim, shape = draws.randrange(rank), [draws.own.randint(2, 9) for _ in range(rank)]
    sizes = [draws.own.randint(2, size) for size in shape]
    sizes[dim] = draws.size(300)
    index = draws.layout(sizes, draws.choice([torch.int32, torch.int64]))
    x = Layout.of(torch.empty(shape, dtype=dtype, device="meta"))
    return {
        "inputs": (x, index, draws.input(sizes, dtype)),
        "out": None,
        "options": {"dim": dim},
        "given": {1: [draws.own.randrange(shape[dim]) for _ in range(math.prod(sizes))]},
    }


def _judge(case, result, x, index, source):
    def added(values):
        return values(x.double()).scatter_add(case.options["dim"], index, values(source.double()))

    Bounds(added(torch.clone), 2**-20 * added(torch.abs).nan_to_num(0, 0)).check(result, x.dtype)


def _promises(case, memory, result, device):
    (x, *scattered), _ = memory.place(device)
    flipped = (each.flip(case.options["dim"]) for each in scattered)
    assert_same_bits(result, calls.call(case, (x, *flipped), None))


def _values(case, count, dtype):
    return with_specials(case, normal(count, dtype=dtype, device="cpu"), 0.01)


TRIALS = {"_scatter_sum": Trial(_draw, _judge, _values, _promises)}
