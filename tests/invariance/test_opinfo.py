"""PyTorch's own samples of every op that the mode takes over: in the mode, against torch."""

import functools

import pytest
import torch
from support.invariance import DEVICE, device  # noqa: F401
from support.opinfo import op_infos
from torch.utils._pytree import tree_leaves, tree_map_only

import pmpp

NAMES = """
    mm addmm addmm.decomposed bmm baddbmm addbmm mv addmv dot vdot matmul einsum tensordot inner
    nn.functional.linear nn.functional.bilinear nn.functional.conv1d nn.functional.conv2d
    nn.functional.conv3d sum nansum mean nanmean var var.unbiased std std.unbiased var_mean std_mean
    linalg.vector_norm linalg.norm norm logsumexp softmax softmax.with_dtype log_softmax
    log_softmax.with_dtype cumsum nn.functional.normalize nn.functional.instance_norm
    nn.functional.scaled_dot_product_attention nn.functional.conv_transpose1d
    nn.functional.conv_transpose2d nn.functional.interpolate.linear
    nn.functional.interpolate.bilinear nn.functional.layer_norm nn.functional.rms_norm index_add
    scatter_add scatter_reduce.sum scatter_reduce.mean scatter topk
""".split()  # noqa: SIM905
#: Of the largest value: torch rounds some intermediate results that the mode does not.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = list(TOLERANCE) if DEVICE == "cuda" else [torch.float32]

pytestmark = pytest.mark.filterwarnings("ignore")


def outcome(call):
    try:
        return call()
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        return error


def in_and_out_of_mode(call):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = outcome(call)
        with pmpp.batch_invariant():
            return outcome(call), expected


def assert_alike(actual, expected, dtype, sample, strides=True):
    assert type(actual) is type(expected), (sample, actual, expected)
    if isinstance(expected, Exception):
        assert str(actual).splitlines()[0] == str(expected).splitlines()[0], sample
        return
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if theirs is None:
            assert ours is None
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), sample
        if strides and theirs.numel():
            steps = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
            assert all(size == 1 or a == b for size, a, b in steps), sample
        scale = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        limit = max(TOLERANCE[dtype], TOLERANCE.get(theirs.dtype, 0)) * max(scale, 1)
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=limit, equal_nan=True, msg=lambda text: f"{sample}: {text}"
        )


def cases(name, dtype, where, **options):
    info = op_infos()[name]
    if not info.supports_dtype(dtype, where):
        pytest.skip("torch does not support this dtype")
    step = 6 if "conv" in name and where == "cuda" else 1  # Each compiles kernels of its own.
    return info, list(info.sample_inputs(where, dtype, **options))[::step]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_results_and_their_other_forms(device, name, dtype):  # noqa: F811
    info, samples = cases(name, dtype, device)

    def forms(sample):
        x, args, kwargs = sample.input, sample.args, sample.kwargs
        result = info(x, *args, **kwargs)
        found = [result]
        if info.supports_out and isinstance(result, torch.Tensor):
            for out in (torch.full_like(result, torch.nan), result.new_empty(0)):
                assert info(x, *args, **kwargs, out=out) is out
                found.append(out)
        if info.inplace_variant is not None and x.shape == result.shape and x.dtype == result.dtype:
            target = x.clone()
            assert info.inplace_variant(target, *args, **kwargs) is target
            found.append(target)
        return found

    everything = lambda: [outcome(functools.partial(forms, each)) for each in samples]  # noqa: E731
    for ours, theirs, sample in zip(*in_and_out_of_mode(everything), samples, strict=True):
        assert_alike(ours, theirs, dtype, sample.summary(), strides="attention" not in name)


@pytest.mark.parametrize("name", NAMES)
def test_gradients(device, name):  # noqa: F811
    info, samples = cases(name, torch.float32, device, requires_grad=True)

    def gradients(sample):
        arguments = (sample.input, sample.args, sample.kwargs)
        leaves = [t for t in tree_leaves(arguments) if getattr(t, "requires_grad", False)]
        results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
        torch.manual_seed(0)
        seeds = tree_map_only(torch.Tensor, lambda t: torch.randn(t.shape).to(t), results)
        return torch.autograd.grad(results, leaves, seeds, allow_unused=True)

    everything = lambda: [outcome(functools.partial(gradients, each)) for each in samples]  # noqa: E731
    for ours, theirs, sample in zip(*in_and_out_of_mode(everything), samples, strict=True):
        assert_alike(ours, theirs, torch.float32, sample.summary(), strides=False)


def test_bad_input_gets_the_error_of_torch(device):  # noqa: F811
    count = 0
    for info in map(op_infos().get, NAMES):
        for bad in info.error_inputs(device) if info.error_inputs_func else ():
            sample, count = bad.sample_input, count + 1
            call = functools.partial(info, sample.input, *sample.args, **sample.kwargs)
            assert_alike(*in_and_out_of_mode(call), torch.float32, info.name)
    assert count > 30
