"""The KernelBot files: their time beside the library's, and the CUDA ones' time to build."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.machine import Machine
from pmpp.bench.targets import BOTH, Group, Speed, Time
from pmpp.submission.assemble import assemble
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.sizes import SIZES, Sizes, shapes_of, squares

#: A size at which the host's time shows, and one at which only the GPU's does.
_TIMED: dict[str, list[Sizes]] = {
    "vadd": squares(1024, 8192),
    "grayscale": squares(512, 8192),
    "matmul": [(128, 128, 128), (4096, 5120, 4096)],
}

# Prints the seconds from the file's import to the end of its first call at every size.
_FIRST_RUN = """
import runpy, sys, time, torch
sys.modules["pmpp"] = None
torch.zeros(1, device="cuda")
start = time.perf_counter()
custom_kernel = runpy.run_path({path!r})["custom_kernel"]
for shapes in {calls!r}:
    custom_kernel([torch.empty(shape, dtype={dtype}, device="cuda") for shape in shapes])
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """For this run's files and builds. It starts empty, so that builds are cold."""
    return tempfile.TemporaryDirectory(prefix="pmpp-submissions-", ignore_cleanup_errors=True)


@functools.cache
def _first_runs() -> dict[str, subprocess.CompletedProcess[str]]:
    """Builds the three CUDA files at once, each in a fresh process. All end before this does."""

    def run(op: str, folder: str) -> subprocess.CompletedProcess[str]:
        path = Path(folder, f"{op}.py")
        path.write_text(assemble(op, "cuda"), encoding="utf-8")
        calls = [shapes_of(op, sizes) for sizes in SIZES[op]]
        code = _FIRST_RUN.format(path=str(path), calls=calls, dtype=CONTRACTS[op].dtype)
        environment = {**os.environ, "TORCH_EXTENSIONS_DIR": folder}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with ThreadPoolExecutor(len(SIZES)) as pool:
        return dict(zip(SIZES, pool.map(partial(run, folder=_folder().name), SIZES), strict=True))


def _build_seconds(op: str) -> float:
    done = _first_runs()[op]
    if done.returncode:
        raise RuntimeError(f"the file's first run failed:\n{done.stderr[-4000:]}")
    return float(done.stdout.split()[-1])


@functools.cache
def _custom_kernel(op: str, backend: str) -> Callable[[Any], torch.Tensor]:
    if backend == "cuda":
        _build_seconds(op)
    names: dict[str, Any] = {"__name__": "submission"}
    exec(assemble(op, backend), names)
    return names["custom_kernel"]


@dataclass(frozen=True)
class BuildCase(Case):
    name: str
    op: str
    backends = ("cuda",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        result.timer, result.seconds = "build", {"cuda": _build_seconds(self.op)}


@dataclass(frozen=True)
class FileCase(Case):
    op: str
    sizes: Sizes
    timer: str
    backends: tuple[str, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.op} {'x'.join(map(str, self.sizes))}, {self.backends[0]} file"

    def measure(self, machine: Machine, result: Measurement) -> None:
        (backend,) = self.backends
        dtype = CONTRACTS[self.op].dtype
        data = tuple(
            machine.random(*shape, dtype=dtype) for shape in shapes_of(self.op, self.sizes)
        )
        *inputs, out = data
        expected = getattr(pmpp, self.op)(*inputs, backend="torch")

        def check(actual: torch.Tensor) -> None:
            compare(actual, expected)
            out.fill_(torch.nan)  # The next contender writes the same tensor.

        with mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=_folder().name):
            library = partial(getattr(pmpp, self.op), *inputs, out=out, backend=backend)
            # A `backend` argument costs host time, so it is left out if "auto" runs that back end.
            if "auto" in machine.backends and machine.behind_auto(self.op) == backend:
                library = partial(getattr(pmpp.kernelbot, self.op), data)
            file = partial(_custom_kernel(self.op, backend), data)
            calls = result.correct({backend: file, "library": library}, check)
        result.timer, result.seconds = self.timer, getattr(machine.timers, self.timer)(calls)


GROUPS = [
    Group(
        "submission-build",
        "The CUDA files' first run at all of KernelBot's sizes, the three at once",
        [BuildCase(f"{op}, cuda file from an empty cache", op) for op in SIZES],
        [Time(60, "s", "cuda")],
    ),
    *(
        Group(
            f"submission-{backend}",
            "KernelBot files against the library's same back end",
            [
                FileCase(op, sizes, timer, (backend,))
                for op in _TIMED
                for sizes, timer in zip(_TIMED[op], ("wall", "cold"), strict=True)
            ],
            [Speed("minimum", 1 / 1.03, "library", backend)],
        )
        for backend in BOTH
    ),
]
