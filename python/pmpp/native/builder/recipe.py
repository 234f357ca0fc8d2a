"""What goes into the library, and the file name that says so."""

import hashlib
import platform
import runpy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from . import cpp_text
from .targets import covers

CXX_FLAGS = ("-O3", "-DNDEBUG")
NVCC_FLAGS = ("-O3", "-DNDEBUG")
_UNITS = (".cu", ".cpp")
_HEADERS = (".cuh", ".h")


@dataclass(frozen=True)
class Recipe:
    """Holds the sources' text, so that what is compiled is exactly what was hashed."""

    #: By path below the source folder, with the units that the table of variants stands for.
    files: Mapping[str, str]
    targets: tuple[int, ...]
    #: By folder, the only compute capabilities that its units are compiled for.
    architectures: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, targets: tuple[int, ...]) -> "Recipe":
        paths = sorted(path for path in folder.rglob("*") if path.suffix in _UNITS + _HEADERS)
        files = {p.relative_to(folder).as_posix(): p.read_text(encoding="utf-8") for p in paths}
        families = runpy.run_path(str(folder / "variants.py"))["FAMILIES"].values()
        for family in families:
            files |= family.units()
        limits = {each.folder: each.architectures for each in families if each.architectures}
        return cls(files, targets, limits)

    def units(self) -> list[str]:
        """The files to compile."""
        return [name for name in self.files if name.endswith(_UNITS) and self.targets_of(name)]

    def targets_of(self, unit: str) -> tuple[int, ...]:
        limits = [archs for folder, archs in self.architectures.items() if unit.startswith(folder)]
        return tuple(arch for arch in self.targets if all(arch in each for each in limits))

    def object_name(self, unit: str, compilers: object) -> str:
        """Changes with the unit and the headers that it includes, but with no other source."""
        archs = self.targets_of(unit) if unit.endswith(".cu") else ()
        return f"{_digest(cpp_text.joined([unit], self.files), archs, compilers)}.o"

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
        digest = _digest(sorted(self.files.items()), sorted(self.architectures.items()))
        return f"pmpp-torch{torch.__version__}-{digest}-sm"


def _digest(*inputs: object) -> str:
    torch_build = (torch.version.git_version, torch.version.cuda, platform.machine())
    everything = (torch_build, CXX_FLAGS, NVCC_FLAGS, inputs)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:16]
