"""How long the CUDA KernelBot files take to build. Their kernels are timed with the library's."""

import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pmpp.bench.case import Case, Measurement
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Time
from pmpp.submission.assemble import assemble
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.sizes import SIZES, shapes_of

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
def _first_runs() -> dict[str, subprocess.CompletedProcess[str]]:
    """Builds the three CUDA files at once, each in a fresh process and from an empty cache."""

    def run(op: str, folder: str) -> subprocess.CompletedProcess[str]:
        path = Path(folder, f"{op}.py")
        path.write_text(assemble(op, "cuda"), encoding="utf-8")
        calls = [shapes_of(op, sizes) for sizes in SIZES[op]]
        code = _FIRST_RUN.format(path=str(path), calls=calls, dtype=CONTRACTS[op].dtype)
        environment = {**os.environ, "TORCH_EXTENSIONS_DIR": folder}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(SIZES)) as pool:
        return dict(zip(SIZES, pool.map(partial(run, folder=folder), SIZES), strict=True))


@dataclass(frozen=True)
class BuildCase(Case):
    name: str
    op: str
    backends = ("cuda",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        done = _first_runs()[self.op]
        if done.returncode:
            raise RuntimeError(f"the file's first run failed:\n{done.stderr[-4000:]}")
        result.timer, result.seconds = "build", {"cuda": float(done.stdout.split()[-1])}


GROUPS = [
    Group(
        "submission-build",
        "The CUDA files' first run at all of KernelBot's sizes, the three at once",
        [BuildCase(f"{op}, cuda file from an empty cache", op) for op in SIZES],
        [Time(60, "s", "cuda")],
    ),
]
