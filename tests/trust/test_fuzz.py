"""A quick slice of the random cases, and proof that their checks can fail."""

import math
from dataclasses import replace

import pytest
import torch

import pmpp
from trust import calls, fuzz, random_cases
from trust.cases import OPS, Case, Layout
from trust.draws import FAMILY
from trust.ops import matmul

# The interpreter and grayscale's oracle use NumPy, which warns of the special values.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_every_op_and_gpu_back_end_has_its_turn():
    assert {op for op, backend in random_cases.TURNS if backend == "cuda"} == {
        name for name, op in OPS.items() if op.cuda
    }
    assert {op for op, backend in random_cases.TURNS if backend == "triton"} >= {
        name for name, op in OPS.items() if op.triton and op.is_public
    }


@pytest.mark.parametrize("op", OPS)
def test_random_cases(target, op):
    if target.backend != "torch" and (op, target.backend) not in random_cases.TURNS:
        pytest.skip("the op has no such kernel")
    share = max(random_cases.TURNS.count((op, target.backend)), 1)
    count = {"torch": 40, "triton": 3, "cuda": 25}[target.backend] * share
    if target.interpreted and "matmul" in op:  # Each takes a second or more.
        count = share
    for index in range(count):
        case = fuzz.on_any_card(
            random_cases.case(index * FAMILY, target.device, op, target.backend)
        )
        print(repr(case))
        fuzz.check(case, target.device)


@pytest.mark.parametrize("op", OPS)
def test_a_wrong_element_is_caught(op, monkeypatch):
    call, caught, has_only_indices = calls.call, 0, op in ("_mask_extents", "sample")

    def last_of(results):
        """The last that is not an index, if there is one."""
        return max(OPS[op].unpack(results)[::-1], key=torch.is_floating_point)

    def faulty(case, tensors, out):
        result = call(case, tensors, out)
        last = last_of(result)
        if last.is_floating_point():
            middle = last[tuple(size // 2 for size in last.shape)]
            middle.copy_(middle.nan_to_num(1, 1, 1).abs() * 1.1 + 0.5)
        elif has_only_indices:
            last += 1
        return result

    monkeypatch.setattr(calls, "call", faulty)
    cases = [random_cases.case(number, "cpu", op, "torch") for number in range(20)]
    results = [last_of(case.meta()[1]) for case in cases]
    pairs = zip(cases, results, strict=True)
    spoilt = [c for c, x in pairs if (x.is_floating_point() or has_only_indices) and x.numel()]
    for case in spoilt:
        try:
            fuzz.check(replace(case, tf32=False), "cpu")
        except AssertionError:
            caught += 1
    assert caught >= len(spoilt) - 1 > 0  # An element may be infinite, or too large to notice.


def test_the_checks_of_promised_bits_tell_right_from_wrong():
    for number in range(30):
        case = replace(random_cases.case(number, "cpu", "matmul", "torch"), values="whole")
        case.options["activation"] = None
        memory = calls.memory_for(case, matmul.values)
        result = calls.run(case, memory, "cpu")
        matmul.promises(case, memory, result, "cpu")
        a, b = (each.shape for each in case.inputs[:2])
        if min(len(a), len(b)) > 1 and a[-2] > 1 and result.numel():
            with pytest.raises(AssertionError):
                matmul.promises(case, memory, torch.full_like(result, 0.5), "cpu")


def test_a_mask_that_hides_keys_with_minus_infinity_is_never_negated():
    drawn = (random_cases.case(number, "cpu", "_attention", "torch") for number in range(1500))
    pairs = [(case.inputs[0], case.inputs[3]) for case in drawn if case.inputs[3]]
    assert {mask.dtype == q.dtype for q, mask in pairs if mask.negated} == {True}


def beside(tensor, step):
    return tensor.as_strided((), (), tensor.storage_offset() + step)


# Each spoils a right product of two 6×6 matrices, whose rows are 8 elements apart.
FAULTS = {
    "writes before out": (lambda a, out: beside(out, -1).zero_(), "outside out"),
    "writes in a gap": (lambda a, out: beside(out, 6).zero_(), "outside out"),
    "copies poison": (lambda a, out: beside(out, 46).copy_(beside(a, 46)), "outside out"),
    "changes an input": (lambda a, out: a[2, 2].add_(1), "input 0"),
    "reads a gap": (lambda a, out: out[0, 0].add_(0 * beside(a, 6)), "1 of 36"),
    "skips an element": (lambda a, out: out[5, 5].fill_(math.nan), "1 of 36"),
    "keeps 16 bits": (lambda a, out: out.view(torch.int32).bitwise_and_(-256), "are wrong"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_caught(fault, monkeypatch):
    (spoil, message), right = FAULTS[fault], pmpp.matmul

    def faulty(a, b, *, out, **options):
        spoil(a, right(a, b, out=out, **options))
        return out

    layout = Layout((6, 6), torch.float32, (8, 1))
    case = Case(fault, "matmul", "torch", (layout, layout), layout)
    fuzz.check(case, "cpu")
    monkeypatch.setattr(pmpp, "matmul", faulty)
    with pytest.raises(AssertionError, match=message):
        fuzz.check(case, "cpu")
