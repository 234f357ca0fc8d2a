"""What the build and packaging tests share."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from pmpp.native.builder import Unavailable, toolkit

#: Stands in for the real sources, which take minutes. Registers `stand_in::answer() -> 42`.
STAND_IN = {
    "bindings/answer.cpp": """
        #include <torch/library.h>
        int half_of_it();
        TORCH_LIBRARY(stand_in, m) { m.def("answer", [] { return int64_t{2} * half_of_it(); }); }
    """,
    "kernels/half.h": "constexpr int kHalf = 21;",
    "kernels/answer.cu": """
        #include "half.h"
        __global__ void everywhere() {}
        int half_of_it() { return kHalf; }
    """,
    # An op's part. It has the base name of another file, and an instruction that only sm_90a has.
    "kernels/hopper/answer.cu": """
        __global__ void hopper() { asm volatile("wgmma.fence.sync.aligned;"); }
        int half_of_it();
        extern "C" int ask_the_bindings() { return half_of_it(); }
    """,
    "variants.py": (
        "from types import SimpleNamespace as Family\n"
        "FAMILIES = {'hopper': Family(folder='kernels/hopper/', architectures=(90,), units=dict)}"
    ),
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def pretend_cards(monkeypatch, cards, listed):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: divmod(cards[i], 10))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)


def fake_nvcc(home, script):
    nvcc = write_files(home, {"bin/nvcc": f"#!/bin/sh\n{script}\n"}) / "bin/nvcc"
    nvcc.chmod(0o755)
    return nvcc


def without_root():
    """Starts a command line so that permissions bind it, even if the tests run as root."""
    if os.geteuid():
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("root can write anywhere, and setpriv cannot take that away")
    return prefix


def require_toolkit():
    try:
        return toolkit.find()
    except Unavailable as error:
        if os.environ.get("PMPP_TEST_REQUIRE_NVCC"):
            raise
        pytest.skip(str(error))


def environment(**variables):
    """This process's environment with no GPU in sight, plus `variables`."""
    unwanted = ("TORCH_CUDA_ARCH_LIST", "TRITON_INTERPRET", "PMPP_BACKEND", "PMPP_PREBUILD")
    kept = {name: value for name, value in os.environ.items() if name not in unwanted}
    return {**kept, "CUDA_VISIBLE_DEVICES": "", **{k: str(v) for k, v in variables.items()}}


def python(*arguments, cwd=None, **variables):
    """Runs a fresh interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
