"""What the CUDA matmul's planner asks of the kernels and the card. Needs no GPU."""

import math
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support.matmul import BFLOAT, DTYPES, FLOAT, HALF, problem_of

from pmpp.core.card import H100, Card
from pmpp.gemm import select
from pmpp.gemm.product import products
from pmpp.gemm.sm90.general.launch import Store

L4 = Card(arch=89, num_sms=58, shared_memory=101_376, l2_bytes=48 << 20)


def plan(problem, card):
    """With only the two families that take every product."""
    with mock.patch.object(select, "RULES", select.RULES[-2:]):
        return select.plan(problem, card)


def matrix(*shape, dtype=HALF, transposed=False):
    if transposed:
        return matrix(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.empty(shape, dtype=dtype, device="meta")


def kernels(problem, card=H100):
    return [step.kernel.removeprefix("gemm_") for step in plan(problem, card).steps]


@pytest.mark.parametrize("seed", range(4))
def test_random_problems_keep_within_the_cards_limits(seed):
    rng = random.Random(seed)
    for _ in range(60):
        m, n, k = (rng.choice([1, 8, 64, 128]) * rng.randint(1, 70) for _ in range(3))
        batch, dtype = rng.choice([(), (), (3,), (2, 5)]), rng.choice(DTYPES)
        a = matrix(*batch, m, k, dtype=dtype, transposed=rng.random() < 0.3)
        b = matrix(*batch[1:], k, n, dtype=dtype, transposed=rng.random() < 0.5)
        bias, residual = (rng.choice([None, matrix(*s, dtype=dtype)]) for s in [(n,), (m, n)])
        problem = problem_of(a, b, bias, residual, batch_invariant=rng.random() < 0.7)
        steps = plan(replace(problem, tf32=dtype == FLOAT and rng.random() < 0.3), H100).steps
        (settings,) = (step.settings for step in steps if "sm90_general" in step.kernel)
        assert settings["shared_bytes"] <= H100.shared_memory
        assert 2 <= settings["stages"] <= 32 and settings["stage_bytes"] % 1024 == 0
        assert settings["blocks"] <= 132 and settings["blocks"] % settings["cluster_size"] == 0
        assert settings["slices"] == -(-k // problem.chunk) or not problem.batch_invariant
        for name in "ab":
            size, *fields = settings[f"{name}_map"]
            strides, box = fields[5:9], fields[9:]
            assert all(stride > 0 and stride % 16 == 0 for stride in strides)
            assert max(box) <= 256 and box[0] * size % 16 == 0
            copies = settings[f"{name}_boxes"] * settings[f"{name}_sharers"]
            assert copies * math.prod(box) * size == settings[f"{name}_bytes"]


@pytest.mark.parametrize("card", [H100, L4], ids=["H100", "L4"])
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_aligned_operands_are_read_in_place(card, a_transposed, b_transposed):
    a = matrix(3, 264, 72, dtype=BFLOAT, transposed=a_transposed)
    planned = plan(problem_of(a, matrix(3, 72, 8, dtype=BFLOAT, transposed=b_transposed)), card)
    (step,) = planned.steps
    assert planned.scratch == 0 and ("multistage" in step.kernel) == (card == L4)


@pytest.mark.parametrize(
    ("m", "n", "k", "b_transposed", "packed", "shifted", "margin"),
    [
        (4096, 768, 50257, False, [], True, 0),
        (4096, 50257, 768, True, [], False, 15),
        (4096, 50257, 768, False, ["b"], False, 15),
        (4095, 4095, 4095, False, ["ab"], False, 0),
        (4095, 4095, 2047, False, ["ab"], False, 0),  # The rows fall into unequal classes.
        (4096, 16384, 2049, False, ["a"], False, 0),
        (16, 768, 50257, False, ["a"], False, 0),
    ],
)
def test_unaligned_matrices_are_skewed_or_packed(m, n, k, b_transposed, packed, shifted, margin):
    problem = problem_of(matrix(m, k), matrix(k, n, transposed=b_transposed))
    *first, product = (each for each in plan(problem, H100).steps if "reduce" not in each.kernel)
    sources = [[each.name for each in step.buffers[::2]] for step in first if "pack" in step.kernel]
    assert ["".join(names) for names in sources] == packed
    assert (product.kernel.endswith("shifted"), product.settings["margin"]) == (shifted, margin)


def test_no_asynchronous_copy_reads_part_of_a_tensors_vector():
    a, b, residual = matrix(64, 72)[:, :69], matrix(69, 64), matrix(64, 64)
    assert kernels(problem_of(a, b), L4) == ["pack_2", "sm80_multistage_float16_64"]
    for n, store in (64, Store.TMA), (61, Store.DIRECT):
        (step,) = plan(problem_of(a, b[:, :n], None, residual[:, :n]), H100).steps
        assert step.settings["store"] == store


def test_a_broadcast_operand_is_packed_once():
    a, b = matrix(50, 64, 64).transpose(0, 1), matrix(64, 7)
    assert plan(problem_of(a, b), H100).scratch == 64 * 16


@pytest.mark.parametrize("card", [H100, L4], ids=["H100", "L4"])
def test_a_chunk_is_split_only_on_request(card):
    a, b = matrix(64, 65536), matrix(65536, 1024)
    assert len(kernels(problem_of(a, b), card)) == 1
    assert kernels(problem_of(a, b, batch_invariant=False), card)[1:] == ["reduce_float16"]


@pytest.mark.parametrize("card", [H100, L4], ids=["H100", "L4"])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "dtype", "family"),
    [
        ((1 << 18,), 3, 3, 3, HALF, "small_mn"),
        ((), 1 << 22, 3, 3, FLOAT, "small_k"),
        ((), 4096, 2048, 16, FLOAT, "small_k"),
        ((), 8, 1024, 4096, FLOAT, "gemv_fp32"),
        ((), 1, 1024, 4096, FLOAT, "gemv_fp32"),
        ((), 16, 256, 1024, FLOAT, "gemv_fp32"),
        ((5000,), 13, 12, 50, BFLOAT, "small_mn"),
    ],
)
def test_a_thin_product_is_one_launch_with_no_scratch(card, batch, m, n, k, dtype, family):
    a, b = matrix(*batch, m, k, dtype=dtype), matrix(*batch, k, n, dtype=dtype)
    planned = select.plan(problem_of(a, b), card)
    (step,) = planned.steps
    assert step.kernel.startswith(f"gemm_{family}") and planned.scratch == 0


@pytest.mark.parametrize(("m", "n"), [(4, 4096), (5, 4096), (64, 4096), (4096, 16)])
def test_fp32_with_a_short_side_copies_only_that(m, n):
    problem = problem_of(matrix(m, 4096, dtype=FLOAT), matrix(4096, n, dtype=FLOAT))
    pack, product, *_ = select.plan(problem, H100).steps
    assert pack.buffers[0].name == ("a" if m < n else "b") and "skinny_fp32" in product.kernel


def test_an_empty_sum_reads_no_operand():
    assert kernels(problem_of(matrix(2, 0), matrix(0, 3))) == ["reduce_float16"]


def test_a_third_batch_axis_takes_a_launch_for_each_entry():
    a, b = matrix(5, 1, 7, 8, 8), matrix(1, 3, 1, 8, 8).expand(5, 3, 1, 8, 8).contiguous()
    parts = list(products(problem_of(a.mT, b)))
    assert [part.batch_size for part in parts] == [35] * 3
    assert [part.out.buffer.offset for part in parts] == [0, 7 * 128, 14 * 128]


def test_rows_past_the_kernels_counters_are_cut_into_parts():
    parts = list(products(problem_of(matrix(2**31 + 2, 8), matrix(8, 8))))
    assert sum(part.m for part in parts) == 2**31 + 2 and max(p.m for p in parts) <= 2**30
    starts = [sum(part.m for part in parts[:i]) * 16 for i in range(len(parts))]
    assert [p.a.buffer.offset for p in parts] == [p.out.buffer.offset for p in parts] == starts


def test_too_long_a_sum_is_refused():
    with pytest.raises(ValueError, match="inner size of 2147483648"):
        plan(problem_of(matrix(2**31), matrix(2**31)), H100)
