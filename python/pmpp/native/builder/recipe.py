"""What goes into the library, and the file name that says so."""

import hashlib
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from .targets import HOPPER, covers

CXX_FLAGS = ("-O3", "-DNDEBUG")
NVCC_FLAGS = ("-O3", "-DNDEBUG")
#: Sources in this folder are compiled for sm_90a alone.
HOPPER_FOLDER = "kernels/matmul/hopper/"
_UNITS = (".cu", ".cpp")
_HEADERS = (".cuh", ".h")


@dataclass(frozen=True)
class Recipe:
    """Holds the sources' text, so that what is compiled is exactly what was hashed."""

    #: By path below the source folder.
    files: Mapping[str, bytes]
    targets: tuple[int, ...]

    @classmethod
    def read(cls, folder: Path, targets: tuple[int, ...]) -> "Recipe":
        paths = sorted(path for path in folder.rglob("*") if path.suffix in _UNITS + _HEADERS)
        return cls({p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}, targets)

    def units(self) -> list[str]:
        """The files to compile."""
        return [
            name
            for name in self.files
            if name.endswith(_UNITS)
            and (HOPPER in self.targets or not name.startswith(HOPPER_FOLDER))
        ]

    def library_name(self) -> str:
        return f"{self._prefix()}{'_'.join(map(str, self.targets))}.so"

    def log_name(self) -> str:
        """Where a failed build leaves its output."""
        return self.library_name().removesuffix(".so") + ".log"

    def find_in(self, folder: Path) -> Path | None:
        """A library of these sources and this torch that runs on all the targets."""
        prefix = self._prefix()
        for path in sorted(folder.glob(f"{prefix}*.so")):
            built = path.stem.removeprefix(prefix).split("_")
            if all(map(str.isdecimal, built)) and covers(map(int, built), self.targets):
                return path
        return None

    def _prefix(self) -> str:
        """Depends on no path and not on nvcc, so a library also serves machines without one."""
        torch_build = (torch.version.git_version, torch.version.cuda, platform.machine())
        inputs = (torch_build, CXX_FLAGS, NVCC_FLAGS, sorted(self.files.items()))
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        return f"pmpp-torch{torch.__version__}-{digest}-sm"
