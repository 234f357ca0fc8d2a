"""`vadd` and `grayscale` become part of a neighbour's kernel, and keep their bits."""

import pytest
import torch
from support import assert_same_bits
from support.compiler import ON_GPU, compiled, device  # noqa: F401
from support.grayscale import noise, oracle
from support.invariance import DEVICE  # noqa: F401

import pmpp

pytestmark = pytest.mark.slow


def test_vadd_keeps_its_bits_between_neighbours(device):  # noqa: F811
    """Inductor would skip the roundings of 16 bits, and contract fp32's product into the sum."""
    wide, other = torch.randn(2, 50, 70, device=device)
    half, whole, scalar = wide.bfloat16(), (wide * 300).int(), torch.tensor(0.1)

    def run():
        pairs = [
            (half * half, half[0], 1),
            (wide * other, wide, 1),
            (torch.full_like(half, 0.1), half, 1),
            (wide.half() * 2, whole, 1),
            (whole + 1, whole.to(torch.int8), 1),
        ]
        if ON_GPU:  # On a CPU, torch rounds `alpha` and a 0-dim operand.
            pairs += [(half * half, half, 0.3), (wide * other, wide, -1.7), (-half, scalar, 1)]
        return [pmpp.vadd(a, b, alpha=alpha).double() for a, b, alpha in pairs]

    found, calls = compiled(run)
    assert calls == []
    for pair in zip(found, run(), strict=True):
        assert_same_bits(*pair)


def test_grayscale_keeps_its_bits_between_neighbours(device):  # noqa: F811
    colours = torch.arange(0, 1 << 24, 1 if ON_GPU else 251)[:, None] >> torch.tensor([0, 8, 16])
    colours, floats = colours.to(torch.uint8), noise((2, 4, 30, 40), torch.float32)
    floats[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    cases = [
        *((colours, {"standard": each}) for each in (None, "pillow", "opencv", "torchvision")),
        (colours[:999], {"standard": "pillow", "bgr": True, "out_dtype": torch.float16}),
        (floats, {"channel_dim": 1, "keepdim": True}),
        (floats, {"channel_dim": 1, "out_dtype": torch.uint8}),
        (floats.bfloat16(), {"channel_dim": -3, "weights": [0.1, -0.7, 0.3]}),
        (floats[:, :1], {"channel_dim": 1, "out_dtype": torch.bfloat16}),
    ]
    images = [image.to(device) for image, _ in cases]

    def run(images):
        pairs = zip(images, cases, strict=True)
        return [pmpp.grayscale(image, **options).double() for image, (_, options) in pairs]

    found, calls = compiled(run, images)
    assert calls == []
    for grey, expected, (image, options) in zip(found, run(images), cases, strict=True):
        assert_same_bits(grey, expected if ON_GPU else oracle(image, **options).double())


def test_an_op_stays_a_kernel_if_it_is_alone_named_or_too_wide(device):  # noqa: F811
    def run(x, image):
        named = [pmpp.vadd(x * 2, x, backend=name) * 2 for name in ("cuda", "triton") if ON_GPU]
        return pmpp.vadd(x, x.T), pmpp.grayscale(image), pmpp.vadd(x.double(), x) * 2, *named

    inputs = torch.randn(8, 8, device=device), torch.rand(4, 4, 3, device=device)
    found, calls = compiled(run, *inputs)
    assert sorted(calls) == ["grayscale", *["vadd"] * (len(found) - 1)]
    torch.testing.assert_close(found, run(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_out_is_written_by_the_fused_kernel(device, dynamic):  # noqa: F811
    def run(a, b, out, alone):
        torch.ops.pmpp.vadd(a * a, b, out=out)
        torch.ops.pmpp.vadd(b, b, out=alone)
        return torch.ops.pmpp.vadd(a, b * b, out=a).double()

    inputs = torch.randn(4, 30, 50, device=device).bfloat16()
    ours, eagers = ([each.clone() for each in inputs] for _ in range(2))
    found, calls = compiled(run, *ours, dynamic=dynamic)
    assert calls == ["_vadd_into"]
    for pair in zip([found, *ours], [run(*eagers), *eagers], strict=True):
        assert_same_bits(*pair)


def test_a_users_pass_sees_the_op_and_an_export_holds_it(device):  # noqa: F811
    class Model(torch.nn.Module):
        def forward(self, x):
            return pmpp.vadd(x * x, x).sin()

    seen, x = [], torch.randn(8, device=device)
    with torch._inductor.config.patch(post_grad_custom_post_pass=lambda g: seen.extend(g.nodes)):
        assert compiled(Model(), x)[1] == []
    exported = torch.export.export(Model(), (x,)).run_decompositions().graph.nodes
    for graph in seen, exported:
        assert torch.ops.pmpp.vadd.default in [node.target for node in graph]
