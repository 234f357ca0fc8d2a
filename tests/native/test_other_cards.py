"""What pmpp does on cards and under settings that it has never run on. Needs no GPU."""

import runpy
import warnings
from dataclasses import replace

import pytest
import torch
from support.matmul import HALF, fp32_precision, problem_of
from support.triton_compile import CARDS

from pmpp.catalog import OPS
from pmpp.core import backends
from pmpp.graphs.signature import Signature
from pmpp.problems import matmul as problem
from pmpp.triton_ops.matmul.launch import setup_for, takes_tma
from pmpp.triton_ops.tma import may_use_tma


def meta(*shape):
    return torch.empty(shape, dtype=HALF, device="meta")


@pytest.mark.parametrize(
    ("shape", "strides", "archs"),
    [
        ((64, 64), (64, 1), {90, 100}),
        ((1, 64, 64), (8, 1, 64), {90, 100}),
        ((64, 64), (72, 1), {90}),
        ((2, 64, 64), (64, 64, 1), {90}),
        ((512, 64), (128, 1), {90}),
        ((513, 64), (128, 1), {90, 100}),
    ],
    ids=["dense", "transposed", "padded", "overlapping", "just under 128 KB", "over it"],
)
def test_where_tma_is_used(shape, strides, archs):
    assert {arch for arch, card in CARDS.items() if may_use_tma(card, shape, strides, 2)} == archs


def test_matmul_keeps_tma_from_a_small_slice_on_blackwell():
    for a, archs in (meta(64, 64), {90, 100}), (meta(64, 128)[:, :64], {90}):
        setups = {card: setup_for(problem_of(a, meta(64, 64)), card) for card in CARDS.values()}
        assert {card.arch for card, r in setups.items() if takes_tma(card, r.a, r.b)} == archs


def test_sm_120_gets_the_stages_of_a_card_with_as_much_shared_memory():
    large = problem_of(meta(4096, 4096), meta(4096, 4096))
    found, expected = (setup_for(large, CARDS[arch]).default for arch in (120, 89))
    assert found.stages == expected.stages >= 3


@pytest.mark.parametrize(("value", "allowed"), [("0", False), ("1", True)])
def test_nvidias_override_turns_tf32_off(monkeypatch, value, allowed):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    describe = runpy.run_path(problem.__file__)["describe"]  # The variable is read on import.
    x, options = torch.empty(2, 2), {"activation": None, "out_dtype": None, "batch_invariant": True}
    with fp32_precision("tf32"):
        assert describe(x, x, x, None, None, **options).tf32 == allowed


@pytest.mark.parametrize(("hip", "reason"), [("7.2", "for ROCm"), (None, "cuda:0 is sm_75")])
def test_on_a_card_with_no_kernels_auto_takes_the_formula(monkeypatch, hip, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    # ROCm's device properties lack fields that `card_of` reads.
    monkeypatch.setattr(backends, "card_of", None if hip else lambda _: replace(CARDS[80], arch=75))
    backends.warn_once.cache_clear()
    gpu = torch.device("cuda", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {backends.choose(op, "auto", gpu) for op in OPS.values()} == {"torch"}
    (warning,) = caught
    assert reason in str(warning.message)
    for backend in "cuda", "triton":
        with pytest.raises(RuntimeError, match=f"the {backend} back end cannot run: .*{reason}"):
            backends.choose(OPS["matmul"], backend, gpu)


@pytest.mark.parametrize(
    "name",
    [
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    ],
)
def test_replay_keys_on_torchs_reduced_precision(name):
    settings, before = torch.backends.cuda.matmul, Signature((), {}).key
    setattr(settings, name, not getattr(settings, name))
    after = Signature((), {}).key
    setattr(settings, name, not getattr(settings, name))
    assert before != after and before == Signature((), {}).key
