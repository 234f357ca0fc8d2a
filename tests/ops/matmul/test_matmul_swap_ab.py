"""sm90_swap_ab: every tiling that it is offered fits the card and gives the same bits."""

import functools
import itertools
import math
import random

import pytest
import torch
from support import Guarded, assert_same_bits
from support.forced import planned_by
from support.matmul import BFLOAT, HALF, normal, problem_of

import pmpp
from pmpp.catalog import OPS
from pmpp.core.card import H100, card_of
from pmpp.core.plan import Plan
from pmpp.gemm import select
from pmpp.gemm.grouped import product_of
from pmpp.gemm.packing import Scratch
from pmpp.gemm.product import products
from pmpp.gemm.sm90 import general, swap_ab
from pmpp.problems import grouped


def operands(m, n, k, groups, gated, transposed, make):
    """a, b, up and offsets. Some groups are empty, and the last rows are in none."""
    lead = (groups,) if groups else ()
    b, up = (make(*lead, k, n) if transposed else make(*lead, n, k).mT for _ in "bu")
    ends = torch.randint(m - m // 16 + 1, (groups,)).sort().values.int().to(b.device)
    return make(m, k), b, up if gated else None, ends if groups else None


def product_for(a, b, up, offsets):
    out = a.new_empty(len(a), b.shape[-1])
    return product_of(grouped.describe(out, a, b, offsets, up=up, activation=None))


def meta(*shape):
    return torch.empty(shape, dtype=HALF, device="meta")


def test_every_candidate_for_a_size_class_keeps_within_the_cards_limits():
    rng, seen = random.Random(0), set()
    for _ in range(150):
        m = rng.choice([1, 8, 100]) * rng.randint(1, 70)
        n, k = (rng.choice([8, 64, 256]) * rng.randint(1, 70) for _ in "nk")
        kind = rng.choice([0, 0, 5, 300]), rng.random() < 0.3, rng.random() < 0.4
        product = product_for(*operands(m, n, k, *kind, meta))
        if not swap_ab.supports(product, H100):
            assert k > product.chunk and (product.groups or product.up)
            continue
        for tiling in swap_ab.candidates(product.representative(), H100):
            step = swap_ab.FAMILY.steps(product, tiling, H100, Scratch())[0]
            settings = step.settings
            seen.add(step.kernel)
            assert settings["shared_bytes"] <= H100.shared_memory
            assert 2 <= settings["stages"] <= 32 and settings["stage_bytes"] % 1024 == 0
            assert settings["blocks"] <= 132 and settings["blocks"] % tiling.cluster_size == 0
            assert settings["producers"] <= 4 and (tiling.k_blocks == 1 or k % 64 == 0)
            copied = 0
            for index in range(settings["producers"]):
                which, offset, size, *_ = settings[f"load{index}"]
                *_, fast, slow, chunk = settings[("a_map", "b_map", "up_map")[which]]
                assert (offset, size) == (copied, 2 * math.prod((fast, slow, chunk)))
                assert slow <= 256
                copied += size
            assert copied == settings["stage_bytes"]
    assert len(seen) == 6


# M, N, K, groups, gated, transposed.
CASES = {
    "one row": (1, 520, 1024, 0, False, False),
    "ragged": (203, 1096, 200, 0, False, False),
    "several waves": (2100, 2568, 192, 0, False, False),
    "weights along N": (333, 1280, 512, 0, False, True),
    "ragged weights along N": (1500, 2200, 136, 0, False, True),
    "chunks": (150, 120, 5000, 0, False, False),
    "gated": (1300, 1576, 256, 0, True, False),
    "gated along N": (19, 1000, 520, 0, True, True),
    "small groups": (90, 1032, 512, 40, False, False),
    "many groups": (700, 264, 128, 301, False, False),
    "large groups": (3000, 1280, 200, 7, False, True),
    "groups in chunks": (500, 64, 3072, 9, False, False),
    "gated groups": (2000, 776, 256, 33, True, False),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), [*zip(CASES, itertools.cycle([HALF, BFLOAT]))])
def test_every_candidate_has_the_bits_of_the_triton_back_end(case, dtype):
    card = card_of(torch.device("cuda", 0))
    a, b, up, offsets = operands(*CASES[case], lambda *s: normal(*s, dtype=dtype, device="cuda"))
    product = product_for(a, b, up, offsets)
    if not swap_ab.supports(product, card):
        pytest.skip("needs a Hopper card")
    name = "gated_matmul" if up is not None else "matmul" if offsets is None else "grouped_matmul"
    tensors = [each for each in (a, b, up, offsets) if each is not None]
    expected = getattr(pmpp, name)(*tensors, activation=None, backend="triton")
    for tiling in swap_ab.candidates(product.representative(), card):

        def planner(problem, card, tiling=tiling):
            scratch = Scratch()
            return Plan(swap_ab.FAMILY.steps(product, tiling, card, scratch), scratch.bytes)

        out = Guarded(expected.shape, dtype, "cuda")
        forced = planned_by(OPS[name], planner)
        forced(*tensors, activation=None, backend="cuda", out=out.tensor.fill_(torch.nan))
        out.assert_intact()
        assert_same_bits(out.tensor, expected)


def test_a_residual_of_few_rows_stays_with_it():
    for rows, family in (1, swap_ab), (256, swap_ab), (8192, general):
        problem = problem_of(meta(rows, 4096), meta(4096, 4096).T, None, meta(rows, 4096))
        assert select.family_for(next(products(problem)), H100) is family.FAMILY


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("case", [name for name, each in CASES.items() if not any(each[3:5])])
def test_every_candidate_adds_a_residual_as_sm90_general_does(case, dtype):
    """In place too, where tiles at the edges must not overlap."""
    card = card_of(torch.device("cuda", 0))
    if card.arch != 90:
        pytest.skip("needs a Hopper card")
    m, n, *_ = CASES[case]
    a, b, *_ = operands(*CASES[case], lambda *s: normal(*s, dtype=dtype, device="cuda"))
    bias, row, full = (normal(*s, dtype=dtype, device="cuda") for s in ([n], [n], [m, n + 8]))
    full = full[:, 8:]

    def forced(tiling):
        op = planned_by(OPS["matmul"], lambda problem, card: select.plan(problem, card, tiling))
        return functools.partial(op, a, b, backend="cuda")

    reference = forced(general.Tiling(64, 64, 128))
    product = next(products(problem_of(a, b, bias, full)))
    for run in map(forced, swap_ab.candidates(product.representative(), card)):
        for addends, name in ((None, full), None), ((bias, row), "gelu"), ((bias, full), "_silu"):
            expected, out = reference(*addends, activation=name), Guarded((m, n), dtype, "cuda")
            assert_same_bits(run(*addends, activation=name, out=out.tensor), expected)
            out.tensor.copy_(addends[1])
            run(addends[0], out.tensor, activation=name, out=out.tensor)
            assert_same_bits(out.tensor, expected)
            out.assert_intact()
