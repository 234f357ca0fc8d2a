"""What goes into a library, and the file name that says so."""

import hashlib
import os
import platform
import runpy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from . import cpp_text
from .targets import covers

CXX_FLAGS = ("-O3", "-DNDEBUG")
NVCC_FLAGS = ("-O3", "-DNDEBUG")
#: The part with all the sources that belong to no op. Every other part links to it.
BINDINGS = "bindings"
_UNITS = (".cu", ".cpp")
_HEADERS = (".cuh", ".h")


@dataclass(frozen=True)
class Recipe:
    """Holds the sources' text, so that what is compiled is exactly what was hashed."""

    #: Texts by path below the source folder, including the units that `variants.py` generates.
    files: Mapping[str, str]
    targets: tuple[int, ...]
    #: By folder, the only compute capabilities that its units are compiled for.
    architectures: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: The folders below `kernels/` that hold an op's kernels. Each can be built as a part.
    kernel_folders: tuple[str, ...] = ()
    #: From PMPP_NVCC_FLAGS.
    extra_nvcc_flags: tuple[str, ...] = ()
    #: `BINDINGS` or one of `kernel_folders`; None for the whole library.
    part: str | None = None

    @classmethod
    def read(cls, folder: Path, targets: tuple[int, ...]) -> "Recipe":
        paths = sorted(path for path in folder.rglob("*") if path.suffix in _UNITS + _HEADERS)
        files = {p.relative_to(folder).as_posix(): p.read_text(encoding="utf-8") for p in paths}
        families = runpy.run_path(str(folder / "variants.py"))["FAMILIES"].values()
        for family in families:
            files |= family.units()
        # Reading torch's headers is most of the bindings' compile time, so they form one unit.
        joined = [name for name in files if name.startswith("bindings/") and name.endswith(".cpp")]
        files["bindings.cpp"] = "".join(f'#include "{name}"\n' for name in joined)
        limits = {each.folder: each.architectures for each in families if each.architectures}
        folders = tuple(sorted({family.folder.split("/")[1] for family in families}))
        flags = tuple(os.environ.get("PMPP_NVCC_FLAGS", "").split())
        return cls(files, targets, limits, folders, flags)

    def only(self, part: str | None) -> "Recipe":
        return replace(self, part=part)

    def parts(self) -> list["Recipe"]:
        """The bindings, and then the kernels of each op that has any for these targets."""
        parts = map(self.only, (BINDINGS, *self.kernel_folders))
        return [part for part in parts if part.units()]

    def units(self) -> list[str]:
        """The files to compile."""
        units = [name for name in self.files if name.endswith(_UNITS) and self.targets_of(name)]
        units = [unit for unit in units if not unit.startswith("bindings/")]
        return [unit for unit in units if self.part in (None, self._part_of(unit))]

    def targets_of(self, unit: str) -> tuple[int, ...]:
        limits = [archs for folder, archs in self.architectures.items() if unit.startswith(folder)]
        return tuple(arch for arch in self.targets if all(arch in each for each in limits))

    def object_name(self, unit: str, compilers: object) -> str:
        """Changes with the unit and the headers that it includes, but with no other source."""
        flags = (self.targets_of(unit), self.extra_nvcc_flags) if unit.endswith(".cu") else ()
        return f"{_digest(cpp_text.joined([unit], self.files), flags, compilers)}.o"

    def library_name(self) -> str:
        return f"{self._prefix()}{'_'.join(map(str, self.targets))}.so"

    def soname(self) -> str:
        """Has no targets in it, since the bindings that a part finds may be for more cards."""
        return f"{self._prefix().removesuffix('-sm')}.so"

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

    def _part_of(self, unit: str) -> str:
        folders = (each for each in self.kernel_folders if unit.startswith(f"kernels/{each}/"))
        return next(folders, BINDINGS)

    def _prefix(self) -> str:
        """Depends on no path and not on nvcc, so a library also serves machines without one."""
        sources = sorted(self.files.items()), sorted(self.architectures.items())
        digest = _digest(*sources, self.extra_nvcc_flags)
        return f"pmpp-torch{torch.__version__}-{digest}-{f'{self.part}-' if self.part else ''}sm"


def _digest(*inputs: object) -> str:
    torch_build = (torch.version.git_version, torch.version.cuda, platform.machine())
    everything = (torch_build, CXX_FLAGS, NVCC_FLAGS, inputs)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:16]
