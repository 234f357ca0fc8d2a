"""The Triton kernels of the grouped products compile for other cards, and fit them."""

import pytest
import torch
from support.matmul import BFLOAT, FLOAT
from support.triton_compile import Case, compile_launches


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "archs"), [(BFLOAT, (89, 100)), (FLOAT, (89,))], ids=str)
def test_gated_experts_fit(dtype, archs):
    a = torch.empty(4096, 256, dtype=dtype, device="meta")
    gate, up = torch.empty(4, 2048, 256, dtype=dtype, device="meta").mT.chunk(2, -1)
    offsets = torch.empty(4, dtype=torch.int32, device="meta")
    kernels = compile_launches("gated_matmul", [Case((a, gate, up, offsets))], archs)
    assert {each.arch for each in kernels if each.name == "matmul_kernel"} == set(archs)
