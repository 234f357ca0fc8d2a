"""Builds a file's C++ with `load_inline`: a binding, and a library for each kernel that runs.

A matmul kernel takes seconds to compile and a run needs few of them, so each waits until a plan
names it. It links to the binding, and registers itself there as it is loaded.
"""

import hashlib
import os
import shlex
import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch.utils import cpp_extension

from pmpp.csrc.variants import FAMILIES, VARIANTS
from pmpp.native.builder import cpp_text, targets, toolkit
from pmpp.native.builder.recipe import CXX_FLAGS, NVCC_FLAGS


class Build(NamedTuple):
    """One call of `load_inline`."""

    label: str
    cpp: str
    cuda: str
    archs: Sequence[int]
    #: A C++ namespace of the file's own, so that no symbol meets one of an installed pmpp.
    namespace: str
    #: The library to link to. The binding has none.
    binding: str | None

    def library(self) -> Path:
        digest = hashlib.sha256(repr((self, torch.__version__, sys.version)).encode()).hexdigest()
        name = f"{self.label}_{digest[:12]}"
        root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
        return Path(root, name, f"{name}.so").absolute()

    def load(self) -> Any:
        _find_tools()
        folder, rename = self.library().parent, f"-Dpmpp={self.namespace}"
        folder.mkdir(parents=True, exist_ok=True)
        # torch's own lock outlives a killed build, and would be waited on for ever.
        with FileLock(folder / "guard"):
            toolkit.offer_runtime(Path(cpp_extension.CUDA_HOME or ""), folder)
            (folder / "lock").unlink(missing_ok=True)
            return cpp_extension.load_inline(
                folder.name,
                cpp_sources=self.cpp,
                cuda_sources=self.cuda,
                extra_cflags=[*CXX_FLAGS, rename],
                extra_cuda_cflags=[*NVCC_FLAGS, rename, *map(targets.gencode, self.archs)],
                extra_ldflags=["-L.", *([shlex.quote(self.binding)] if self.binding else [])],
                build_directory=str(folder),
                with_cuda=True,
                is_python_module=self.binding is None,
                no_implicit_headers=True,
            )


class Extension:
    """`expected` names the variants that later calls are likely to need."""

    def __init__(self, namespace: str, files: Mapping[str, str], expected: Sequence[str]):
        self._namespace, self._files, self._expected = namespace, files, expected
        self._loaded: set[str] = set()
        self._lock = threading.Lock()

    def load_kernels(self, names: Iterable[str]) -> None:
        with self._lock:
            needed = [name for name in dict.fromkeys(names) if name not in self._loaded]
            batch = [*needed, *self._companions(needed)]
            flags = sys.getdlopenflags()
            try:
                with ThreadPoolExecutor(_cores()) as pool:
                    list(pool.map(Build.load, map(self.kernel, batch)))
            finally:
                sys.setdlopenflags(flags)  # torch's threads each change and restore them.
            self._loaded.update(batch)

    def binding(self) -> Build:
        """All the sources that register no kernel."""
        cpp = [path for path in self._files if path.endswith(".cpp")]
        cuda = [path for path in self._files if path.endswith(".cu") and _archs(path)]
        host, device = cpp_text.joined(cpp, self._files), cpp_text.joined(cuda, self._files)
        return Build("pmpp_binding", host, device, _archs(*cuda), self._namespace, None)

    def kernel(self, name: str) -> Build:
        unit, text = VARIANTS[name].unit([name])
        path = f"csrc/{unit}"
        source = cpp_text.joined([path], {**self._files, path: text})
        binding = str(self.binding().library())
        return Build(f"pmpp_{name}", "", source, _archs(path), self._namespace, binding)

    def _companions(self, needed: Sequence[str]) -> list[str]:
        """Other expected kernels, for the cores that would idle while a needed one compiles."""

        def is_pending(name: str) -> bool:
            build = self.kernel(name)
            return name in self._expected and bool(build.archs) and not build.library().exists()

        if not any(map(is_pending, needed)):
            return []
        others = [name for name in self._expected if name not in needed and is_pending(name)]
        return others[: max(_cores() - len(needed), 0)]


def _archs(*paths: str) -> list[int]:
    """Those of the cards at hand that the sources can be compiled for."""
    limits = [
        family.architectures
        for family in FAMILIES.values()
        if family.architectures and any(path.startswith(f"csrc/{family.folder}") for path in paths)
    ]
    return [arch for arch in targets.for_first_use() if all(arch in each for each in limits)]


def _cores() -> int:
    jobs = os.environ.get("MAX_JOBS", "")
    return max(int(jobs), 1) if jobs.isdecimal() else len(os.sched_getaffinity(0))


def _find_tools() -> None:
    """torch misses the ninja of an inactive environment, and is misled by a wrapper nvcc."""
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    home = cpp_extension.CUDA_HOME
    if not home or not Path(home, "include", "cuda_runtime_api.h").exists():
        cpp_extension.CUDA_HOME = str(toolkit.find().home)
