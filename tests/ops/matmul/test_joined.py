"""Joined products share a launch where they can, and each keeps the bits that it has alone."""

import itertools

import pytest
import torch
from support import assert_same_bits
from support.forced import planned_by
from support.matmul import BFLOAT, FLOAT, HALF, normal

import pmpp
from pmpp.core.card import H100, card_of
from pmpp.core.plan import Plan
from pmpp.gemm.packing import Scratch
from pmpp.gemm.sm90 import swap_ab
from pmpp.ops.matmul import joined


def tensors(m, k, widths, dtype, device):
    """The second product has no bias, and the third has one in fp32."""
    weights = [normal(n, k, dtype=dtype, device=device).T for n in widths]
    kinds = zip(widths, (dtype, None, FLOAT), strict=False)
    biases = [kind and normal(n, dtype=kind, device=device) for n, kind in kinds]
    absent = [None] * (3 - len(widths))
    return [normal(m, k, dtype=dtype, device=device), *weights, *absent, *biases, *absent]


def problems_of(given):
    results = [
        given[0].new_empty(0 if b is None else (len(given[0]), b.shape[1])) for b in given[1:4]
    ]
    return joined.OP.describe(results, *given)


def kernels(given):
    return [step.kernel for step in joined.OP.cuda(problems_of(given), H100).steps]


@pytest.mark.parametrize("m", [1, 32, 256])
@pytest.mark.parametrize(
    ("k", "widths"), [(2048, (2048, 512, 512)), (4096, (4096, 1024, 1024)), (768, (768, 768))]
)
def test_few_rows_take_one_launch(m, k, widths):
    given = tensors(m, k, widths, BFLOAT, "meta")
    assert kernels(given) == ["gemm_sm90_swap_ab_bfloat16_1x256_joined"]


def test_chunks_of_k_and_other_layouts_take_launches_of_their_own():
    along_n = tensors(8, 512, (512, 512), HALF, "meta")
    along_n[2] = along_n[2].contiguous()
    chunked, odd = (tensors(8, k, (512, n), HALF, "meta") for k, n in ((4096, 128), (512, 100)))
    for found in map(kernels, (along_n, chunked, odd)):
        assert len(found) >= 2 and not any("joined" in name for name in found)


# M, K and each N.
CASES = {
    "one row": (1, 2048, (2048, 512, 512)),
    "narrower than a tile": (19, 200, (8, 1096, 24)),
    "two": (203, 768, (776, 264)),
    "several waves": (2100, 192, (2568, 520, 136)),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), [*itertools.product(CASES, [HALF, BFLOAT])], ids=str)
def test_every_candidate_gives_each_product_its_own_bits(case, dtype):
    card, given = card_of(torch.device("cuda", 0)), tensors(*CASES[case], dtype, "cuda")
    pairs = zip(given[1:4], given[4:], strict=True)
    expected = [
        pmpp.matmul(given[0], b, bias, backend="cuda") for b, bias in pairs if b is not None
    ]
    functions = [torch.ops.pmpp._joined_matmul]
    if card.arch == 90:
        whole = swap_ab.join([*joined.parts(problems_of(given))], card)
        for tiling in swap_ab.candidates(whole.representative(), card):
            plan = Plan(swap_ab.FAMILY.steps(whole, tiling, card, Scratch()))
            functions.append(planned_by(joined.OP, lambda problems, card, plan=plan: plan))
    for function in functions:
        found = function(*given, backend="cuda")
        for result, wanted in zip(found, expected, strict=False):
            assert_same_bits(result, wanted)
            result.fill_(torch.nan)  # The next call gets this memory.
