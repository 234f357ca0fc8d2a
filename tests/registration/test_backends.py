"""The choice of back end, and what importing pmpp leaves alone."""

import dataclasses
import logging
import sys
import warnings

import pytest
import torch
from support import run_python
from support.samples import each_op

from pmpp.core import backends
from pmpp.core.card import H100
from pmpp.native import build
from pmpp.ops.vadd import op as vadd
from pmpp.registration import eager, launches

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture
def machine(monkeypatch):
    """Sets up what `backends` finds on a machine with an H100; gives the list of builds begun."""
    builds = []

    def forget():
        for name in "process_default", "why_unavailable", "load_bindings":
            getattr(backends, f"_{name}").cache_clear()
        backends.warn_once.cache_clear()

    def set_up(nvcc=True, triton=True, default=""):
        def load(part, may_build=True):
            builds.extend([part] * may_build)
            if not (nvcc and may_build):
                raise build.Unavailable("no nvcc")

        monkeypatch.setattr(build, "load", load)
        monkeypatch.setattr(backends, "card_of", lambda device: H100)
        monkeypatch.setenv("PMPP_BACKEND", default)
        if not triton:
            monkeypatch.setitem(sys.modules, "triton", None)
        forget()
        return builds

    yield set_up
    forget()


@pytest.mark.parametrize(
    ("default", "asked", "device", "chosen"),
    [
        ("", "auto", CPU, "torch"),
        ("", "auto", GPU, "cuda"),
        ("", "triton", GPU, "triton"),
        ("", "torch", GPU, "torch"),
        ("triton", "auto", GPU, "triton"),
        ("torch", "auto", GPU, "torch"),
        ("triton", "cuda", GPU, "cuda"),
        ("cuda", "auto", CPU, "torch"),
    ],
)
def test_choice(machine, default, asked, device, chosen):
    builds = machine(default=default)
    assert backends.choose(vadd.OP, asked, device) == chosen
    assert builds == ["vadd"] * (chosen == "cuda")


@pytest.mark.parametrize(
    ("default", "asked", "nvcc", "is_built"),
    [
        ("", "auto", True, True),
        ("", "auto", False, True),
        ("", "triton", True, False),
        ("triton", "auto", True, False),
    ],
)
def test_only_auto_builds_the_bindings_for_triton(machine, caplog, default, asked, nvcc, is_built):
    builds, is_loaded = machine(nvcc=nvcc, default=default), nvcc and is_built
    with caplog.at_level(logging.INFO, "pmpp"):
        assert [backends.load_bindings(asked, GPU) for _ in range(2)] == [is_loaded] * 2
    assert builds == [build.BINDINGS] * is_built
    assert ["Python launches" in each for each in caplog.messages] == [True] * (not is_loaded)


@pytest.mark.parametrize(
    ("missing", "prefers_triton", "chosen", "warned"),
    [
        ({}, True, "triton", 0),
        ({"nvcc": False}, True, "triton", 0),
        ({"nvcc": False}, False, "triton", 1),
        ({"triton": False}, True, "cuda", 1),
        ({"triton": False}, False, "cuda", 0),
    ],
)
def test_auto_falls_back_with_one_warning(machine, missing, prefers_triton, chosen, warned):
    machine(**missing)
    op = dataclasses.replace(vadd.OP, prefers_triton=lambda card: prefers_triton)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ops = op, op, dataclasses.replace(op, kernels="gemm")
        assert [backends.choose(each, "auto", GPU) for each in ops] == [chosen] * 3
    assert sum("pmpp: using" in str(each.message) for each in caught) == warned


@pytest.mark.parametrize(
    ("default", "asked", "message"),
    [
        ("", "cuda", "cuda back end cannot run: no nvcc"),
        ("cuda", "auto", "cuda back end cannot run: no nvcc"),
        ("", "triton", "Triton cannot be imported"),
        ("", "auto", "no nvcc.*Triton cannot be imported"),
        ("fast", "auto", "PMPP_BACKEND is 'fast'"),
    ],
)
def test_a_back_end_that_cannot_run_says_why(machine, default, asked, message):
    machine(nvcc=False, triton=False, default=default)
    with pytest.raises((RuntimeError, ValueError), match=message):
        backends.choose(vadd.OP, asked, GPU)


@each_op
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_gpu_back_ends_refuse_cpu_tensors(sample, backend, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"needs CUDA tensors.*on cpu"):
        sample.on(backend)(*sample.inputs("cpu", size=7))


def test_triton_launches_are_kept_but_bounded(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(launches, "CAPACITY", 2)
    kernels, x = eager.Kernels(vadd.OP), torch.ones(64, device=device)
    for alpha in 0.5, 2.0:
        assert kernels.default(x, x, alpha=alpha, backend="triton")[0] == 1 + alpha
    assert len(kernels._launches) == 1
    for size in 16, 32, 48:
        kernels.default(x[:size], x[:size], alpha=0.5, backend="triton")
        assert len(kernels._launches) <= 2


def test_import_and_cpu_calls_start_nothing():
    code = """
        import sys, torch, pmpp
        x = torch.ones(3, 3)
        pmpp.grayscale(pmpp.matmul(x, pmpp.vadd(x, x, out=torch.empty(3, 3))))
        heavy = "triton", "torch._dynamo", "torch.utils.cpp_extension", "pmpp.native.build"
        print(torch.cuda.is_initialized(), *(name for name in heavy if name in sys.modules))
    """
    assert run_python(code).split() == ["False"]
