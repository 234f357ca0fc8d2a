"""Builds `csrc/bindings` against a stand-in for CUDA, and runs the checks in support/ on it."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import run_python
from support.toolchain import require_toolkit

from pmpp.native import build

TESTS = Path(__file__).parents[1] / "support"


def build_for_host(library, *flags):
    bindings = [path for path in build.SOURCES.glob("bindings/*.cpp") if path.stem != "device"]
    sources = [*bindings, build.SOURCES / "kernels/step.cpp", TESTS / "host_device.cpp"]
    home = Path(torch.__file__).parent
    folders = [build.SOURCES, home / "include", require_toolkit().home / "include"]
    subprocess.run(
        [
            *("c++", "-std=c++20", "-shared", "-fPIC", *flags, "-o", library, "-xc++", "-"),
            *(f"-I{folder}" for folder in folders),
            *(f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"),
        ],
        # As one unit, so that torch's headers are read once.
        input="".join(f'#include "{source}"\n' for source in sources),
        text=True,
        check=True,
    )


@pytest.mark.slow
def test_binding_on_the_cpu(tmp_path):
    """One test, so that the bindings are compiled once."""
    library = tmp_path / "binding.so"
    build_for_host(library)
    for name in "binding_checks.py", "triton_launch_checks.py":
        # conftest.py would turn Triton's interpreter on.
        arguments = ["-q", "-pno:cacheprovider", "--noconftest", str(TESTS / name)]
        code = f"import sys, pytest; sys.exit(pytest.main({arguments!r}))"
        run_python(code, PMPP_TEST_LIBRARY=library, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None)
