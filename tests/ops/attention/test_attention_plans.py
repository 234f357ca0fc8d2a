"""What attention launches, checked with no GPU."""

import pytest
import torch
from support.triton_compile import CARDS, Case, compile_launches

from pmpp.core.call import Call
from pmpp.core.card import H100
from pmpp.core.errors import Unsupported
from pmpp.core.op import allocate
from pmpp.ops.attention.op import OP


def _meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _plan(q, k, mask=None, extents=None, card=H100, **options):
    call = Call.bind(OP, (q, k, k, mask, extents), {"scale": 1.0, **options})
    return OP.cuda(call.describe(tuple(map(allocate, call.results()))), card)


@pytest.mark.parametrize(
    ("batch", "queries", "mask", "kernels"),
    [
        (1, 1, None, ["decode_bfloat16_128"]),
        (2, 1, None, ["decode_bfloat16_128", "combine_bfloat16"]),
        (1, 3, None, ["bfloat16_128", "combine_bfloat16"]),
        (64, 1, None, ["decode_bfloat16_128"]),
        (1, 4096, _meta(4096, 4096, dtype=torch.bool), ["scan_bool", "bfloat16_128"]),
        (1, 4096, _meta(4096, 4096).T, ["copy_2", "scan_bfloat16", "biased_bfloat16_128"]),
    ],
)
def test_steps(batch, queries, mask, kernels):
    plan = _plan(_meta(batch, 32, queries, 128), _meta(batch, 8, 4096, 128), mask)
    assert [step.kernel.removeprefix("attention_") for step in plan.steps] == kernels


@pytest.mark.parametrize(("batch", "cluster"), [(1, 2), (8, 2), (32, 1)])
def test_decode_with_extents_is_one_launch(batch, cluster):
    mask = _meta(batch, 1, 1, 1024, dtype=torch.bool)
    extents = torch.ops.pmpp._mask_extents(mask)
    plan = _plan(_meta(batch, 32, 1, 64), _meta(batch, 8, 1024, 64), mask, extents)
    (step,) = plan.steps
    assert (step.settings["cluster"], step.settings["splits"], plan.scratch) == (
        cluster,
        cluster,
        0,
    )


@pytest.mark.parametrize("batch", [1, 4, 8])
def test_long_decode_is_split(batch):
    plan = _plan(_meta(batch, 64, 1, 128), _meta(batch, 8, 131072, 128))
    assert plan.steps[0].settings["splits"] == 256


def test_scratch_is_far_smaller_than_the_scores():
    x, mask = _meta(2, 32, 32768, 128), _meta(2, 1, 32768, 32768, dtype=torch.bool)
    assert _plan(x, x).scratch == 0
    assert _plan(x, x, mask).scratch < 50 * 2 * 32768
    assert _plan(x, x, mask[:, :, :1], is_causal=True).scratch < 50 * 2 * 32768


@pytest.mark.parametrize(("dtype", "card"), [(torch.float32, H100), (torch.float16, CARDS[100])])
def test_cuda_passes_on_what_is_tritons(dtype, card):
    x = _meta(1, 1, 8, 64, dtype=dtype)
    with pytest.raises(Unsupported, match="16-bit dtypes on Hopper"):
        _plan(x, x, card=card)


@pytest.mark.slow
def test_tritons_largest_tiles_fit_the_smallest_card():
    cases = []
    for dtype in torch.float16, torch.float32:
        x = _meta(1, 1, 256, 128, dtype=dtype)
        cases.append(Case((x, x, x, _meta(256, 256, dtype=dtype)), {"scale": 1.0}))
    assert {kernel.name for kernel in compile_launches("_attention", cases, archs=(86,))} == {
        "attention_kernel",
        "attention_extents_kernel",
        "attention_seen_kernel",
        "attention_sequences_kernel",
    }
