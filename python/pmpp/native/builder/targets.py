"""Which architectures to build for. One is a compute capability as one number: 90 is Hopper."""

import os
import re
from collections.abc import Iterable

import torch

from . import Unavailable

OLDEST = 80
HOPPER = 90
_NAMED = {"Ampere": "8.0 8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0 12.0"}


def for_first_use() -> tuple[int, ...]:
    """The cards at hand. They outrank TORCH_CUDA_ARCH_LIST, which containers set to everything."""
    return visible() or _listed() or _common()


def ahead_of_time() -> tuple[int, ...]:
    return _listed() or visible() or _common()


def covers(built: Iterable[int], needed: Iterable[int]) -> bool:
    """Machine code also runs on later cards of the same major version."""
    runs_on = {card for arch in built for card in range(arch, arch - arch % 10 + 10)}
    return runs_on.issuperset(needed)


def gencode(arch: int) -> str:
    """nvcc's flag for `arch`. wgmma exists only in the "a" variant of Hopper."""
    name = f"{arch}a" if arch == HOPPER else arch
    return f"-gencode=arch=compute_{name},code=sm_{name}"


def visible() -> tuple[int, ...]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_capability(index) for index in range(count)]
    return _supported({10 * major + minor for major, minor in cards}, "this machine")


def _common() -> tuple[int, ...]:
    """For a build with no GPU and no TORCH_CUDA_ARCH_LIST. Blackwell came with CUDA 12.8."""
    cuda = torch.version.cuda
    too_old = cuda is not None and tuple(map(int, cuda.split(".")[:2])) < (12, 8)
    return (80, 89, 90) if too_old else (80, 89, 90, 100)


def _listed() -> tuple[int, ...]:
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace("native", "").replace("+PTX", "")
    for name, numbers in _NAMED.items():
        text = text.replace(name, numbers)
    found = set()
    for word in text.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", word)
        if not match:
            raise Unavailable(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}, which is no architecture; "
                'write it like "8.0;9.0", or unset it'
            )
        found.add(int(match[1] + match[2]))
    return _supported(found, "TORCH_CUDA_ARCH_LIST")


def _supported(found: set[int], source: str) -> tuple[int, ...]:
    if found and max(found) < OLDEST:
        raise Unavailable(
            f"the kernels need sm_{OLDEST} (Ampere) or newer, and the newest in {source} is "
            f'sm_{max(found)}; use backend="torch" there'
        )
    return tuple(sorted(arch for arch in found if arch >= OLDEST))
