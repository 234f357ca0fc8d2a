"""matmul's scratch memory, and tensors past 2^31 elements."""

import pytest
import torch
from support import assert_same_bits
from support.matmul import BFLOAT, FLOAT, HALF, integers, oracle

import pmpp

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["cuda", "triton"])]


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "copies"),
    [
        (1024, 1536, 1024, HALF, 0),
        (16, 1024, 8192, BFLOAT, 0),
        (1023, 1535, 1021, HALF, 1.1),  # One padded copy.
        (1024, 1536, 1024, FLOAT, 1.55),  # Three bf16 components for each fp32.
    ],
    ids=str,
)
def test_scratch_is_at_most_one_copy_of_the_operands(backend, m, n, k, dtype, copies):
    a, b, out = (torch.ones(s, dtype=dtype, device="cuda") for s in ((m, k), (k, n), (m, n)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    pmpp.matmul(a, b, backend=backend, out=out)
    after = torch.cuda.memory_stats()
    assert after["requested_bytes.all.peak"] - before <= copies * (a.nbytes + b.nbytes)
    assert after["requested_bytes.all.current"] == before
    assert (out == k).all()


def large_buffer(*shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB of free GPU memory")
    return torch.zeros(shape, dtype=HALF, device="cuda")


@pytest.mark.parametrize("n", [2**15, 2**15 + 1])
def test_result_past_2_to_the_31(backend, n):
    out = large_buffer(2**16 + 8, n)
    a, b = (integers(*s, dtype=HALF, device="cuda") for s in ((len(out), 16), (16, n)))
    pmpp.matmul(a, b, backend=backend, out=out)
    for rows in (slice(16), slice(-16, None)):
        assert_same_bits(out[rows], oracle(a[rows], b).to(HALF))


@pytest.mark.parametrize("step", [2**27, 2**27 + 1])
@pytest.mark.parametrize("batched", [False, True])
def test_operand_past_2_to_the_31(backend, step, batched):
    a = large_buffer(17, step)[:, :64]
    a.copy_(integers(17, 64, dtype=HALF, device="cuda"))
    b = integers(64, 24, dtype=HALF, device="cuda")
    if batched:
        a, b = a.unflatten(1, (2, 32)), integers(17, 32, 24, dtype=HALF, device="cuda")
    assert_same_bits(pmpp.matmul(a, b, backend=backend), oracle(a, b).to(HALF))
