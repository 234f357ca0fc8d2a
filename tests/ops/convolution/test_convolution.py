"""The convolution kernels: right values, and one sum whatever the batch, size, layout or tile."""

import math

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE
from support.triton_compile import Case, compile_launches

import pmpp  # noqa: F401

ON_GPU = DEVICE == "cuda"
#: The input's shape, the weight's, and the options.
LAYERS = {
    "3x3": ((2, 16, 9, 8), (24, 16, 3, 3), {"padding": [1]}),
    "3x3 through TMA": ((2, 48, 5, 6), (8, 48, 3, 2), {"padding": [2, 0], "dilation": [2, 1]}),
    "1D through TMA": ((2, 48, 11), (8, 48, 3), {"padding": [1]}),
    "3D through TMA": ((2, 48, 2, 3, 2), (8, 48, 2, 2, 1), {"padding": [1, 0, 0]}),
    "stem": ((2, 3, 12, 10), (16, 3, 5, 5), {"stride": [2], "padding": [2]}),
    "1x1": ((2, 20, 4, 6), (9, 20, 1, 1), {}),
    "grouped 1D": ((2, 12, 21), (4, 6, 3), {"groups": 2, "dilation": [2], "padding": [3]}),
    "3D": ((2, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"stride": [1, 2, 1], "padding": [1, 0, 0]}),
    "transposed": (
        (2, 8, 3, 4),
        (8, 3, 3, 2),
        {"transposed": True, "stride": [2, 3], "padding": [1, 0], "output_padding": [1, 2]},
    ),
    "transposed and dilated": (
        (2, 4, 7),
        (4, 3, 5),
        {"transposed": True, "stride": [6], "dilation": [4], "padding": [3], "groups": 2},
    ),
    "depthwise": ((2, 8, 11, 4), (8, 1, 3, 3), {"groups": 8, "padding": [1]}),
    "depthwise, two filters": ((2, 3, 19), (6, 1, 4), {"groups": 3, "stride": [2]}),
    "depthwise, transposed": (
        (2, 4, 3, 3),
        (4, 1, 3, 4),
        {"groups": 4, "transposed": True, "stride": [2]},
    ),
}


def convolve(*tensors, **options):
    return torch.ops.pmpp._convolution(*tensors, **options, backend="triton")


def exact(x, weight, bias=None, transposed=False, **options):
    name = f"conv{'_transpose' * transposed}{x.dim() - 2}d"
    wide = (each if each is None else each.double() for each in (x, weight, bias))
    return getattr(torch.nn.functional, name)(*wide, **options)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_a_sample_is_right_and_has_its_bits_alone_and_in_either_layout(name):
    x_shape, weight_shape, options = LAYERS[name]
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    x, weight = normal(*x_shape, dtype=dtype), normal(*weight_shape, dtype=dtype)
    bias = normal(exact(x, weight, **options).shape[1], dtype=dtype)
    result, expected = convolve(x, weight, bias, **options), exact(x, weight, bias, **options)
    torch.testing.assert_close(result, expected.to(dtype))
    assert result.is_contiguous()
    alone = convolve(channels_last(x[1:]), channels_last(weight), bias, **options)
    assert_same_bits(alone, result[1:])
    assert alone.stride(1) == 1 or weight.shape[1] == 1


@pytest.mark.parametrize("groups", [1, 16])
def test_a_pixel_has_its_bits_in_a_crop_and_nothing_spreads_past_its_window(groups):
    x, weight = normal(1, 16, 12, 7), normal(16, 16 // groups, 3, 3)
    x[0, :, 0, 0] = math.nan
    result = convolve(x, weight, groups=groups)
    assert result.isnan().sum() == 16
    assert_same_bits(convolve(x[:, :, 3:9, 1:], weight, groups=groups), result[:, :, 3:7, 1:])


def test_fp32_follows_the_setting_of_cudnn(monkeypatch):
    x, weight = normal(1, 8, 6, 6, dtype=torch.float32), normal(8, 8, 3, 3, dtype=torch.float32)
    expected = exact(x, weight)
    for allow_tf32, least, most in (True, 1e-4, 2e-2), (False, 0, 2e-5), (True, 1e-4, 2e-2):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allow_tf32)
        for _ in range(2):  # On a GPU, the second call finds its plan in C++.
            assert least <= (convolve(x, weight) - expected).abs().max() <= most


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("side", [1, 3])
def test_no_tile_changes_a_bit(side, dtype):
    x, weight = normal(96, 80, 14, 14, dtype=dtype), normal(256, 80, side, side, dtype=dtype)
    result = convolve(x, weight, padding=[side // 2])
    for batch, filters in (1, 256), (24, 256), (96, 64):
        part = convolve(x[:batch], weight[:filters], padding=[side // 2])
        assert_same_bits(part, result[:batch, :filters])
    # TMA cannot take a stride, nor read a 1x1 filter's contiguous input.
    assert_same_bits(convolve(x, weight, padding=[side // 2], stride=[2]), result[..., ::2, ::2])
    assert_same_bits(convolve(channels_last(x), weight, padding=[side // 2]), result)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 8])
def test_offsets_past_int32(groups):
    x = torch.empty(2**31 + 2048, device=DEVICE, dtype=torch.float16)
    x = x.as_strided((3, 8, 8, 8), (2**30, 64, 8, 1)).normal_()
    weight = normal(8, 8 // groups, 3, 3)
    assert_same_bits(convolve(x, weight, groups=groups), convolve(x.clone(), weight, groups=groups))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 5, 8), {}, "x must have 4 channels"),
        ((1, 4, 2), {}, "x is too small"),
        ((1, 4, 8), {"stride": [0]}, r"\[0\] must have a value of at least 1"),
        ((1, 6, 8), {"transposed": True, "output_padding": [1]}, "output_padding must be less"),
    ],
)
def test_bad_input_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        convolve(normal(*shape), normal(6, 4, 3), **options)


@pytest.mark.slow
def test_the_largest_tile_fits_each_card():
    x, weight = torch.empty(64, 256, 14, 14, device="meta"), torch.empty(256, 256, 3, 3)
    cases = [Case((channels_last(x.half()), channels_last(weight.half())), {"padding": [1]})]
    kernels = compile_launches("_convolution", cases, archs=(86, 90, 100))
    assert ["tma" in kernel.name for kernel in kernels] == [False, True, False]
