"""No op of torch's slips through: each is invariant as it is, has a route, or warns."""

import re

import pytest
import torch
from support import opinfo
from support.invariance import device  # noqa: F401

import pmpp
from pmpp.invariance import install, warning  # noqa: F401
from pmpp.invariance.routes import ROUTES
from pmpp.torch_private.overrides import has_own_kernel

SHARES = 16
#: Their results are random, memory that was never written, or one of two writes to a place.
UNDEFINED = re.compile(
    r"multinomial|fractional|empty|^resize|unpool|^(scatter|index_copy|index_put|put)$|^as_strided"
)
#: Stretched, these go out of bounds or out of memory, so only their own samples run.
#: `native_layer_norm` is here since the mode aligns its input only in `layer_norm`.
UNCHECKED = re.compile(
    r"native_.*_norm|_batch_norm_with|_segment_reduce|embedding_bag|^_unsafe"
    r"|combinations|cartesian_prod|meshgrid"
)
#: The words in the name of a product, a convolution or attention.
PRODUCT = re.compile(
    r"mm(?![a-z])|mv(?![a-z])|dot|matmul|(?<![a-z])linear(?!\d)|attention|conv(?!ert)|rnn|transformer"
)
#: Why a product needs neither a route nor a warning.
HARMLESS = {
    "its sums are exact": r"_int_mm",
    "it multiplies nothing": r"_cslt_sparse_mm_search|_cudnn_rnn_flatten_weight",
    "it only raises": r"_triton_.*|sspaddmm",
    "it is for AMD's GPUs": r"miopen_.*",
    "only a routed op calls it": r"_compute_linear_combination|_?conv_depthwise\dd"
    r"|_?slow_conv.*|cudnn_convolution(_transpose)?",
}


def test_every_product_of_this_torch_is_known():
    routed = {route.overload.name() for route in ROUTES}
    products = [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and "backward" not in name
        if PRODUCT.search(name.partition(".")[0]) and has_own_kernel(name, "CUDA")
    ]
    harmless = re.compile(rf"aten::({'|'.join(HARMLESS.values())})(\..*)?")
    assert "aten::mm" in products
    assert [name for name in products if name not in routed and not harmless.fullmatch(name)] == []


def is_warned_of(trial):
    warning.WARNED.clear()
    opinfo.on_gpu(trial)
    return bool(warning.WARNED)


def faults_of(info, where):
    """The first difference in each dtype for which the mode gave no warning."""
    most = 2 if "Ufunc" in type(info).__name__ or "conv" in info.name else 5
    samples = [
        each
        for each in opinfo.samples_of(info, most)
        if not is_warned_of(opinfo.trial_of(info, each).to(where, torch.float32))
    ]
    trials = [opinfo.trial_of(info, each) for each in samples]
    if not UNCHECKED.search(info.name):
        trials = [*opinfo.trials(info, samples, info.name)]
    for dtype in {torch.float32, torch.bfloat16} & set(info.supported_dtypes(where)):
        for trial in (each.to(where, dtype) for each in trials):
            # A stretched call may go to torch, whose attention faults on a misaligned input.
            if not is_warned_of(trial) and (found := opinfo.difference(trial)):
                yield f"{info.full_name} in {dtype} follows {found}: {trial}"
                break


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", range(SHARES))
def test_no_op_follows_the_batch_in_silence(device, share):  # noqa: F811
    infos = [
        each
        for each in [*opinfo.op_infos().values()][share::SHARES]
        if each.supports_dtype(torch.float32, "cpu") and not UNDEFINED.search(each.name)
    ]
    with pmpp.batch_invariant():
        faults = [fault for info in infos for fault in faults_of(info, device)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("error", "found"),
    [
        (lambda x: 0, None),
        (lambda x: len(x) > 100, "a batch of 300, dense"),
        (lambda x: x.storage_offset(), "a batch of 1, misaligned"),
        (lambda x: x.stride(0) == 1, "a batch of 17, first axis last"),
        (lambda x: torch.rand(()), "a second run"),
    ],
)
def test_the_sweep_finds_a_planted_fault(error, found):
    sample = type("Sample", (), {"input": torch.rand(4, 5), "args": (), "kwargs": {}})
    trials = [*opinfo.trials(lambda x: x * (1 + 1e-5 * error(x)), [sample])]
    assert {trial.leaves[0].shape for trial in trials} == {(4, 1028)}
    assert opinfo.difference(trials[0]) == found
