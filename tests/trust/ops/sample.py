"""Random cases of `sample`, against its draw in fp64."""

import math

import torch
from support.matmul import DTYPES, normal
from torch.nn.functional import pad

from pmpp.ops.sample.formula import philox
from pmpp.problems.sample import BLOCK
from trust import calls
from trust.trial import Trial


def _draw(draws):
    rows, vocabulary = draws.size(12), max(draws.size(draws.choice([40, 1500, 20_000])), 1)
    logits = draws.input([rows, vocabulary], draws.choice(DTYPES))._replace(negated=False)
    inputs = logits, draws.input([rows], torch.int64), draws.input([rows], torch.int64)
    options = {"temperature": draws.own.choice([1.0, 0.7, 0.05, 30.0])}
    return {"inputs": inputs, "out": draws.out([rows], torch.int64), "options": options}


def _judge(case, result, logits, seeds, steps):
    """The block and then the token must have the best score, up to fp32's rounding."""
    assert (result.shape, result.dtype) == (seeds.shape, torch.int64)
    rows = zip(result.tolist(), logits.cpu().double(), seeds.cpu(), steps.cpu(), strict=True)
    for token, row, seed, step in rows:
        if row.isneginf().all():
            assert token == -1, f"token {token} is from a row of -inf"
            continue
        assert 0 <= token < len(row), f"token {token} is not in the vocabulary"
        blocks = pad(row / case.options["temperature"], (0, -len(row) % BLOCK), value=-math.inf)
        blocks, (block, place) = blocks.view(-1, BLOCK), divmod(token, BLOCK)
        uniform = (philox(seed, step, torch.arange(BLOCK + len(blocks))).double() + 0.5) / 2**32
        noise = -(-(1 - uniform).log()).log()
        levels = blocks.logsumexp(1) + noise[BLOCK:], blocks[block] + noise[:BLOCK]
        for scores, chosen in zip(levels, (block, place), strict=True):
            assert scores[chosen] >= scores.max() - 1e-4, f"token {token} should not have won"


def _values(case, count, dtype):
    if dtype == torch.int64:
        return torch.randint(-(2**63), 2**63 - 1, (count,))
    logits = 3 * normal(count, dtype=dtype, device="cpu")
    return logits.masked_fill(torch.rand(count) < 0.2, -math.inf)


def _last_row_alone(case, memory, result, device):
    alone = calls.call(case, [x[-1:].contiguous() for x in memory.place(device)[0]], None)
    assert alone.tolist() == result[-1:].tolist()


TRIALS = {"sample": Trial(_draw, _judge, _values, _last_row_alone)}
