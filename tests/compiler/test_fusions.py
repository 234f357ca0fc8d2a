"""The compiler finds pmpp's epilogues, gated and joined products, and what attention can share."""

import pytest
import torch
from support import assert_same_bits
from support.compiler import ON_GPU, compiled, device  # noqa: F401
from support.invariance import DEVICE  # noqa: F401
from support.tiny_models import build, padded, sequences
from torch._inductor import metrics
from torch.nn import functional

import pmpp

pytestmark = pytest.mark.slow


def by_hand(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3.0)))


def tensors(where, rows=(3, 50)):
    x, skip = torch.randn(*rows, 64), torch.randn(*rows, 96)
    made = x, torch.randn(96, 64) / 8, torch.randn(96, 64) / 8, torch.randn(96), skip
    return [each.to(where, torch.bfloat16) for each in made]


def run_compiled(function, *inputs, **options):
    """Also counts the kernels that Inductor writes itself."""
    metrics.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        return *compiled(function, *inputs, **options), metrics.generated_kernel_count


@pytest.mark.parametrize("dynamic", [False, True])
def test_explicit_products_take_their_epilogues(device, dynamic):  # noqa: F811
    def run(x, w, v, bias, skip):
        return [
            functional.gelu(pmpp.matmul(x, w.T) + bias),
            by_hand(pmpp.matmul(x, w.T)) + skip,
            (bias + pmpp.matmul(x, w.T)).relu().float(),
            functional.silu(pmpp.matmul(x, w.T)) * pmpp.matmul(x, v.T),
        ]

    inputs = tensors(device)
    for weight in inputs[1:3]:  # As a parameter's sizes are.
        torch._dynamo.mark_static(weight)
    found, calls, kernels = run_compiled(run, *inputs, dynamic=dynamic)
    assert (sorted(calls), kernels) == (["gated_matmul", *["matmul"] * 3], 0)
    exact = run(*(each.float() for each in inputs))
    torch.testing.assert_close(found, exact, rtol=1e-2, atol=1e-2, check_dtype=False)


def test_what_only_looks_like_an_epilogue_is_left_alone(device):  # noqa: F811
    def run(x, w, v, bias, skip):
        return [
            functional.gelu(pmpp.matmul(x, w.T) * 1.001),
            pmpp.matmul(x[1:], w.T).clamp(0, 1000),
            torch.add(pmpp.matmul(x[2:], w.T), bias, alpha=2),
            pmpp.matmul(x[:, :1], w.T) + skip,
            pmpp.matmul(x[:, 1:], w.T) + bias.long(),
            (skip[0].T.contiguous().T + pmpp.matmul(x[0], w.T)).as_strided((9,), (1,)),
            functional.silu(pmpp.matmul(x[:1], w.T)) * pmpp.matmul(x[2:3, :1], v.T),
        ]

    inputs = tensors(device)
    inputs[0][1, 1] *= 4000
    found, calls, _ = run_compiled(run, *inputs)
    assert calls == ["matmul"] * 8
    torch.testing.assert_close(found, run(*inputs), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("rows", [(1, 1), (3, 50), (3, 700)], ids=str)
def test_in_the_mode_no_fusion_changes_a_bit(device, rows):  # noqa: F811
    def run(x, w, v, bias, skip):
        linear = functional.linear
        return [
            linear(x, w, bias).relu(),
            functional.silu(linear(x, w)) + skip,
            functional.silu(linear(x, w)).float(),
            linear(x, w) + bias,
            functional.silu(linear(x, w)) * linear(x, v),
            linear(x, v) * functional.gelu(linear(x, w), approximate="tanh"),
            *(linear(x, *each) for each in ((w, bias), (v[:32],), (v[32:], bias[32:]))),
        ]

    inputs = tensors(device, rows)
    with pmpp.batch_invariant():
        found, calls, kernels = run_compiled(run, *inputs)
        expected = run(*inputs)
    assert sorted(calls) == ["_joined_matmul", *["gated_matmul"] * 2, *["matmul"] * 4]
    assert kernels == 0
    if not ON_GPU:  # The CPU's formulas sum in fp32 only where there is an epilogue.
        return torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("in_mode", [False, True])
def test_training_keeps_what_backward_needs(device, in_mode):  # noqa: F811
    def run(x, w, v, bias, skip):
        linear = functional.linear if in_mode else lambda x, w, b=None: pmpp.matmul(x, w.T, b)
        gated = linear(functional.silu(linear(x, w)) * linear(x, v), w.T)
        activation = functional.silu if in_mode else functional.gelu
        return linear(activation(linear(gated, v, bias)), w.T)

    inputs = [each.requires_grad_() for each in tensors(device)]
    with pmpp.batch_invariant(in_mode):
        (found, calls, _), expected = run_compiled(run, *inputs), run(*inputs)
    assert {"_gated_matmul_with_sums", "_matmul_activated"} <= set(calls)
    if ON_GPU and in_mode:
        assert_same_bits(found, expected)
    seed = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, inputs[:4], seed) for each in (found, expected))
    for ours, eagers in zip(*gradients, strict=True):
        assert (ours - eagers).float().norm() < 0.02 * eagers.float().norm()


def test_keys_and_values_are_not_copied_for_each_query_head(device):  # noqa: F811
    def run(q, k, v, mask):
        k, v = (each.repeat_interleave(4, 1) for each in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask)

    shapes = (2, 8, 5, 64), (2, 2, 40, 64), (2, 2, 40, 64)
    inputs = [torch.randn(each, device=device, dtype=torch.bfloat16) for each in shapes]
    inputs.append(torch.rand(2, 1, 5, 40, device=device) < 0.8)
    with pmpp.batch_invariant():
        found, calls, kernels = run_compiled(run, *inputs)
        assert_same_bits(found, run(*inputs))
    assert (calls, kernels) == (["_attention"], 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_is_scanned_once_for_all_layers(device, dynamic):  # noqa: F811
    def run(q, k, v, mask, other):
        attend = functional.scaled_dot_product_attention
        for _ in range(3):  # As in transformers, each layer makes its own view.
            q = attend(q, k, v, mask[:, None, None, : k.shape[2]].expand(-1, 4, 1, -1))
        for _ in range(2):
            q = attend(q, k, v, mask[:, None, None, -1:])
        return attend(q, k, v, other[:, None, None, : k.shape[2]])

    shapes = (3, 4, 1, 64), (3, 4, 700, 64), (3, 4, 700, 64)
    inputs = [torch.randn(each, device=device, dtype=torch.bfloat16) for each in shapes]
    inputs += [torch.arange(800, device=device).repeat(3, 1) >= start for start in (37, 90)]
    with pmpp.batch_invariant():
        found, calls, kernels = run_compiled(run, *inputs, dynamic=dynamic)
        assert_same_bits(found, run(*inputs))
    assert (calls, kernels) == (["_mask_extents", *["_attention"] * 6], 0)


def test_transformers_does_not_copy_them_eagerly_either(device):  # noqa: F811
    model = build("llama", torch.float32, device, num_hidden_layers=1)
    batch, _ = padded(sequences(2, 9, device), "left")
    with pmpp.batch_invariant(), torch.autograd.profiler.profile(record_shapes=True) as profile:
        model(**batch)
    call = next(each for each in profile.function_events if each.name == "pmpp::_attention")
    assert [shape[1] for shape in call.input_shapes[:3]] == [4, 2, 2]


def test_an_aotinductor_package_holds_the_fusions(device, tmp_path):  # noqa: F811
    class Model(torch.nn.Module):
        def forward(self, x, w, v, bias, skip):
            gated = functional.silu(pmpp.matmul(x, w.T)) * pmpp.matmul(x, v.T)
            joined = pmpp.matmul(gated, w), pmpp.matmul(gated, v)
            return *joined, (pmpp.matmul(x, w.T) + bias).relu().float()

    inputs = tuple(tensors(device))
    program = torch.export.export(Model(), inputs)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    found = torch._inductor.aoti_load_package(path)(*inputs)
    torch.testing.assert_close(tuple(found), Model()(*inputs), rtol=3e-2, atol=3e-2)
