import pytest
import torch
from support.attention import HAS_GPU, Kernel

from pmpp.problems import attention as problem

#: Back ends and dtypes. Triton's 16-bit kernel is for cards other than Hopper.
KERNELS = [
    *(
        pytest.param(("cuda", dtype), id=f"cuda-{dtype}", marks=pytest.mark.gpu)
        for dtype in (torch.bfloat16, torch.float16)
    ),
    pytest.param(("triton", torch.float32), id="triton-torch.float32"),
    pytest.param(("triton", torch.bfloat16), id="triton-torch.bfloat16", marks=pytest.mark.gpu),
]


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    backend, dtype = request.param
    if backend == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    if not HAS_GPU:  # The interpreter is slow, so it gets short sequences with short chunks.
        monkeypatch.setattr(problem, "CHUNK", 64)
    return Kernel(backend, dtype)
