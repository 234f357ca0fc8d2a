"""Which grayscale kernel serves which layout, and what the Triton kernels compile to."""

import re

import pytest
import torch
from support import Guarded, assert_same_bits
from support.grayscale import DTYPES, noise, oracle
from support.triton_compile import Case, compile_launches

from pmpp.core.card import H100, card_of
from pmpp.csrc.variants import VARIANTS
from pmpp.ops.grayscale.cuda import LAUNCH_LIMIT, plan
from pmpp.problems.grayscale import describe
from pmpp.triton_ops.grayscale.configs import Config
from pmpp.triton_ops.grayscale.launch import prepare

U8, U16, F16, BF16, F32, F64 = DTYPES
DEFAULTS = dict(
    channel_dim=-1, keepdim=False, bgr=False, standard=None, weights=None, out_dtype=None
)


def meta(*shape, dtype=U8):
    return torch.empty(shape, dtype=dtype, device="meta")


def steps_for(image, out_dtype=None, **options):
    out = meta(*image.shape[:-1], dtype=out_dtype or image.dtype)
    return plan(describe(out, image, **DEFAULTS | options), H100).steps


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (meta(32, 1080, 1920, 3), {"planes": 1, "step": 3, "width": 32 * 1080 * 1920}),
        (meta(90, 70, 4), {"planes": 1, "step": 4, "width": 6300}),
        (meta(90, 70, 4)[..., :3], {"planes": 1, "step": 4, "span": 4 * 6300 - 1}),
        (meta(5, 3, 90, 70).movedim(1, -1), {"planes": 3, "step": 1, "width": 6300, "lines": 5}),
        (meta(90, 70, 1), {"planes": 1, "step": 1}),
        (meta(5, 90, 70, 3)[:, :80, :64], {"width": 64, "lines": 80, "fragments_per_row": 4}),
        (meta(5, 90, 70, 3)[:, :80, :63], {"width": 63, "lines": 80, "fragments_per_row": 5}),
        (meta(2**32, 3), {"width": 2**32, "num_fragments": 2**28}),
    ],
)
def test_decoded_layouts_take_the_rows_kernel(image, expected):
    (step,) = steps_for(image)
    assert step.kernel == "grayscale_rows_uint8_uint8"
    assert {name: step.settings[name] for name in expected} == expected


def test_every_pair_of_dtypes_has_a_kernel():
    built = {name for name in VARIANTS if name.startswith("grayscale")}
    steps = [*steps_for(meta(64, 3, dtype=U16), standard="opencv")]
    for dtype in DTYPES:
        for out_dtype in DTYPES:
            steps += steps_for(meta(64, 3, dtype=dtype), out_dtype)
    assert {step.kernel for step in steps} == built


@pytest.mark.parametrize("lines", [1, 3])
def test_huge_strided_images_are_split_without_gaps(lines):
    width = 2**32 + 5
    image = meta(lines, 2 * width + 1, 3)[:, : 2 * width : 2]
    done = 0
    for step in steps_for(image):
        (pixels,) = step.settings["sizes"]
        assert pixels <= LAUNCH_LIMIT
        start = done // width * image.stride(0) + done % width * image.stride(1)
        assert list(step.buffers) == [("image", start), ("out", done)]
        done += pixels
    assert done == lines * width


@pytest.mark.parametrize(
    "config", [Config(0, 128, 1), Config(1, 64, 2), Config(2, 32, 1), Config(4, 256, 8)], ids=str
)
def test_any_triton_config_gives_the_same_bits(target, config):
    if target.backend != "triton":
        pytest.skip("configs are Triton's")
    image = noise((1003, 3), U8).to(target.device)
    out = Guarded((1003,), U8, target.device)
    problem = describe(out.tensor, image, **DEFAULTS | {"standard": "pillow"})
    prepare(problem, card_of(image.device), config)(out.tensor, image)
    assert_same_bits(out.tensor, oracle(image, standard="pillow"))
    out.assert_intact()


@pytest.mark.slow
def test_triton_kernels_compile_to_whole_vectors():
    dense = [
        Case((meta(64, 64, 3),), {"standard": "pillow"}),
        Case((meta(64, 64, 3, dtype=F32),)),
        Case((meta(2, 3, 64, 64, dtype=BF16),), {"channel_dim": 1}),
    ]
    others = [
        Case((meta(64, 200, 4)[:, 1:-3],), {"out_dtype": F16}),
        Case((meta(3, 64, 64, dtype=F64).permute(2, 1, 0),), {"out_dtype": U16}),
    ]
    for kernel in compile_launches("grayscale", dense + others):
        assert kernel.shared_memory == 0, "a pixel moved between threads"
        assert ("griddepcontrol.wait" in kernel.ptx) == (kernel.arch >= 90)
        if kernel.case < len(dense):
            accesses = re.findall(r"\b(?:ld|st)\.global\S*", kernel.ptx)
            assert sorted(accesses) == 3 * ["ld.global.v4.b32"] + ["st.global.v4.b32"]
