"""The mode's route for torch's grouped product."""

import pytest
import torch
from support.grouped import offsets_of
from support.invariance import device, pmpp_calls  # noqa: F401
from support.matmul import BFLOAT, integers
from torch.nn.functional import grouped_mm

import pmpp

pytestmark = pytest.mark.filterwarnings("error:pmpp")


@pytest.mark.parametrize(
    ("shapes", "op"),
    [
        (((32, 16), (3, 24, 16)), "grouped_matmul"),
        (((3, 8, 16), (32, 16)), "grouped_matmul"),
        (((8, 32), (24, 32)), "_grouped_over_k"),
        (((3, 8, 16), (3, 24, 16)), "matmul"),
    ],
)
def test_each_form_of_the_grouped_product(device, shapes, op):  # noqa: F811
    a, b = (integers(*shape, dtype=BFLOAT, device=device).requires_grad_() for shape in shapes)
    offsets = None if op == "matmul" else offsets_of((8, 16, 8), device)

    def call():
        result = grouped_mm(a, b.mT, offs=offsets)
        return result, *torch.autograd.grad(result, (a, b), torch.ones_like(result))

    expected = call()
    with pmpp.batch_invariant():
        assert pmpp_calls(call)[0] == f"pmpp::{op}"
        for pair in zip(call(), expected, strict=True):
            assert torch.equal(*pair)


def test_bad_input_gets_the_error_of_torch(device):  # noqa: F811
    a, b = (integers(*shape, dtype=BFLOAT, device=device) for shape in ((8, 8), (2, 16, 8)))
    with pmpp.batch_invariant(), pytest.raises(RuntimeError, match="contraction dimension"):
        grouped_mm(a, b, offs=offsets_of((3, 5), device))
