"""Convolutions and the ops around them, in the mode. Warnings are errors: all must be covered."""

import pytest
import torch
from support import assert_same_bits
from support.compiler import compiled, device  # noqa: F401
from support.invariance import DEVICE, invariant_device  # noqa: F401
from torch import nn

import pmpp

ON_GPU = DEVICE == "cuda"
DTYPES = [torch.float32, torch.bfloat16] if ON_GPU else [torch.float32]
CHANNELS = 32

pytestmark = pytest.mark.filterwarnings("error:pmpp")

LAYERS = {
    "convolution": lambda: nn.Conv2d(CHANNELS, 16, 3, padding=1),
    "transposed": lambda: nn.ConvTranspose2d(CHANNELS, 16, 2, stride=2),
    "batch norm": lambda: nn.BatchNorm2d(CHANNELS),
    "group norm": lambda: nn.GroupNorm(4, CHANNELS),
    "adaptive pooling": lambda: nn.AdaptiveAvgPool2d(3),
    "global pooling": lambda: nn.AdaptiveAvgPool2d(1),
    "pooling": lambda: nn.AvgPool2d(3, 2, 1),
    "bilinear": lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"),
    "bicubic": lambda: nn.Upsample((9, 5), mode="bicubic", align_corners=True),
}
#: By the `model_type` of `transformers`: the settings, and the shape of a sample.
MODELS = {
    "resnet": ({"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16}, (3, 40, 40)),
    "convnext": ({"depths": [1, 1], "hidden_sizes": [32, 64], "num_stages": 2}, (3, 32, 32)),
    "wav2vec2": (
        {"conv_dim": [32, 32], "conv_kernel": [10, 3], "conv_stride": [5, 2], "hidden_size": 64}
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64},
        (330,),
    ),
}


def layer_of(name, where, dtype):
    layer = LAYERS[name]().to(where, dtype).eval()
    for each in layer.state_dict().values():
        each.copy_(torch.rand(each.shape) + 0.5)
    return layer


def from_tokens(tokens):
    """torch takes this for channels-last only in a batch of more than one."""
    return tokens.transpose(1, 2).reshape(len(tokens), CHANNELS, 7, 10)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_meaning_and_a_sample_its_bits(invariant_device, name, dtype):  # noqa: F811
    layer = layer_of(name, invariant_device, dtype)
    tokens = torch.randn(3, 70, CHANNELS, device=invariant_device).to(dtype).requires_grad_()
    wanted, expected = [tokens, *layer.parameters()], layer(from_tokens(tokens))
    with pmpp.batch_invariant():
        result = layer(from_tokens(tokens))
        assert_same_bits(layer(from_tokens(tokens[1:2])), result[1:2])
        assert_same_bits(layer(from_tokens(tokens).contiguous()), result)
        grad = torch.randn_like(result)
        found = result, *torch.autograd.grad(result, wanted, grad)
    assert result.stride() == expected.stride()
    own = expected, *torch.autograd.grad(expected, wanted, grad)
    for ours, theirs in zip(found, own, strict=True):
        assert (ours - theirs).norm() <= (2e-2 if ON_GPU else 1e-5) * theirs.norm()


@pytest.mark.parametrize("shape", [(5, 6), (3, 6, 20), (2, 6, 3, 3, 2)], ids=str)
def test_the_batch_norm_kernel_is_right(shape):
    x, vectors = torch.randn(shape, device=DEVICE), torch.rand(6, 4, device=DEVICE).unbind(1)
    for given in vectors, vectors[:2]:
        result = torch.ops.pmpp._batch_norm(x, *given, eps=0.1, backend="triton")
        torch.testing.assert_close(result, nn.functional.batch_norm(x, *given, eps=0.1))


def test_bad_input_gets_torchs_error(invariant_device):  # noqa: F811
    x = torch.randn(2, 4, 5, 5, device=invariant_device)
    with pmpp.batch_invariant():
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            nn.functional.conv2d(x, x[:, :3])
        with pytest.raises(RuntimeError, match="running_mean should contain 4 elements"):
            nn.functional.batch_norm(x, x[0, 0, 0], x[0, 0, 0])


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model(invariant_device, name):  # noqa: F811
    transformers, (settings, shape) = pytest.importorskip("transformers"), MODELS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    samples = torch.randn(3, *shape, device=invariant_device, dtype=DTYPES[-1])
    with pmpp.batch_invariant():
        report = pmpp.check_invariance(model.to(samples).eval(), samples)
    assert report, report


@pytest.mark.slow
def test_compiled_layers_have_eagers_bits(device):  # noqa: F811
    layers = [layer_of(name, device, torch.float32) for name in LAYERS]

    def run(x):
        line, volume = x[:, :, 0], x[:, None]
        return [
            *(layer(x) for layer in layers),
            nn.functional.interpolate(line, 13, mode="linear"),
            nn.functional.interpolate(volume, scale_factor=1.3, mode="trilinear"),
        ]

    x = from_tokens(torch.randn(3, 70, CHANNELS, device=device))
    with pmpp.batch_invariant(), torch.no_grad():
        for found, expected in zip(compiled(run, x, dynamic=True)[0], run(x), strict=True):
            assert_same_bits(found, expected)
