"""Which kernels vadd plans, and what Triton compiles them to. None of this needs a GPU."""

import itertools
import re

import pytest
import torch
from support.triton_compile import CARDS, Case, compile_launches
from support.vadd import LAYOUTS
from trust import random_cases

import pmpp
from pmpp.core.card import H100
from pmpp.ops.vadd.cuda import plan
from pmpp.problems.vadd import describe


def halves(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def steps_for(a, b):
    return plan(describe(a + b, a, b, alpha=1), H100).steps


def visited(problem, starts=(0, 0, 0)):
    """The offsets of each element in out, a and b."""
    for index in itertools.product(*(range(axis.size) for axis in problem.axes)):
        yield tuple(
            start + sum(i * axis.strides[role] for i, axis in zip(index, problem.axes, strict=True))
            for role, start in enumerate(starts)
        )


@pytest.mark.parametrize(
    ("layout", "kernel"),
    [
        ("dense", "vadd_dense"),
        ("transposed", "vadd_tiles"),
        ("row", "vadd_rows_aligned"),
        ("column", "vadd_rows_aligned"),
        ("half rows", "vadd_rows_aligned"),
        ("mixed", "vadd_rows_aligned"),
        ("misaligned alike", "vadd_rows_unaligned"),
        ("misaligned differently", "vadd_rows_unaligned"),
        ("channels last", "vadd_tiles"),
        ("odd rows, aligned starts", "vadd_rows_unaligned"),
        ("odd and transposed", "vadd_rows_scalar"),
        ("every other", "vadd_rows_scalar"),
        ("tiny transposed planes", "vadd_rows_scalar"),
        ("small transposed planes", "vadd_tiles"),
        ("tiny broadcast planes", "vadd_rows_scalar"),
        ("planes of a few vectors", "vadd_rows_aligned"),
    ],
)
def test_kernel_choice(layout, kernel):
    for side in 256, 1024, 8192:
        (step,) = steps_for(*LAYOUTS[layout](halves, side))
        assert step.kernel == kernel


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float64], ids=str)
def test_two_transposed_tiles_fit_an_l4(dtype):
    out, card = halves(8192, 8192).to(dtype), CARDS[89]
    (step,) = plan(describe(out, out.T, out.T, alpha=1), card).steps
    assert 0 < step.settings["shared_bytes"] <= card.shared_memory


def test_a_huge_tensor_is_added_in_parts():
    a = halves(2**31 + 1)
    steps = steps_for(a, a)
    assert [step.buffers[0].offset for step in steps] == [0, 2**31, 2**32]
    assert [step.settings["spans"][0] for step in steps] == [2**30, 2**30, 1]


@pytest.mark.parametrize("seed", range(20))
def test_parts_cover_each_element_once(seed):
    case = random_cases.case(seed, "cpu", "vadd", "torch")
    a, b = (each.meta() for each in case.inputs)
    out = case.out_layout.meta() if case.out_layout else pmpp.vadd(a, b)
    problem = describe(out, a, b, alpha=1)
    covered = []
    for starts, part in problem.split_for_32bit_indexing(limit=500):
        assert part.elements <= 500
        assert max(map(max, visited(part))) < 500
        covered += visited(part, starts)
    assert sorted(covered) == sorted(visited(problem))


@pytest.mark.slow
def test_triton_uses_whole_vectors():
    # 8 times an odd number, of which Triton itself infers nothing.
    side = 8 * 1025
    cases = [
        Case(LAYOUTS[layout](halves, side))
        for layout in (
            "dense",
            "transposed",
            "row",
            "column",
            "channels last",
            "planes of a few vectors",
        )
    ]
    cases.append(Case(LAYOUTS["half rows"](halves, 2 * side // 5)))
    for kernel in compile_launches("vadd", cases, archs=(90,)):
        for access in "ld", "st":
            assert re.search(rf"{access}\.global\S*\.v4\.b32", kernel.ptx), (kernel.case, access)
        assert ".ftz" not in kernel.ptx, "subnormals would be flushed"


@pytest.mark.slow
def test_triton_casts_no_integer_straight_to_bfloat16():
    integers, floats = (torch.empty(64, dtype=x) for x in (torch.int32, torch.bfloat16))
    cases = [Case([floats, integers]), Case([integers, integers], out=floats)]
    for kernel in compile_launches("vadd", cases, archs=(90,)):
        assert "cvt.rn.f32.s32" in kernel.ptx and "cvt.rn.bf16.s32" not in kernel.ptx
