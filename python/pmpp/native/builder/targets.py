"""Which architectures to build for. One is a compute capability as one number: 90 is Hopper."""

import os
import re
from collections.abc import Iterable

import torch

from . import Unavailable

OLDEST = 80
HOPPER = 90
#: As in torch's `cpp_extension`.
_NAMED = {
    "Kepler": (35,),
    "Kepler+Tesla": (37,),
    "Maxwell": (50, 52),
    "Maxwell+Tegra": (53,),
    "Pascal": (60, 61),
    "Volta": (70,),
    "Volta+Tegra": (72,),
    "Turing": (75,),
    "Ampere": (80, 86),
    "Ampere+Tegra": (87,),
    "Ada": (89,),
    "Hopper": (90,),
    "Blackwell": (100, 120),  # Their code also runs on 10.3 and 12.1.
    "Blackwell+Tegra": (110,),
    "Rubin": (107,),
}


def for_first_use() -> tuple[int, ...]:
    """The cards at hand. They outrank TORCH_CUDA_ARCH_LIST, which containers set to everything."""
    return visible() or _listed() or _common()


def ahead_of_time() -> tuple[int, ...]:
    return _listed() or visible() or _common()


def covers(built: Iterable[int], needed: Iterable[int]) -> bool:
    runs_on = {card for arch in built for card in _cards_for(arch)}
    return runs_on.issuperset(needed)


def _cards_for(arch: int) -> set[int]:
    """Machine code also runs on later cards of its major version, except on Jetsons.

    This follows the table in `torch.cuda`. 10.1 was renamed to 11.0.
    """
    if arch == 87:
        return {87}
    if arch in (101, 110):
        return {101, 110}
    apart = {101} if _cuda_is_at_least(13, 2) else {87, 101}
    return set(range(arch, arch - arch % 10 + 10)) - apart


def _cuda_is_at_least(*version: int) -> bool:
    return tuple(map(int, (torch.version.cuda or "0").split("."))) >= version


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
    return (80, 89, 90, 100, 120) if _cuda_is_at_least(12, 8) else (80, 89, 90)


def _listed() -> tuple[int, ...]:
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace("native", "").replace("+PTX", "")
    found: set[int] = set()
    for word in text.replace(";", " ").split():
        if word in _NAMED:
            found.update(_NAMED[word])
        elif match := re.fullmatch(r"(\d+)\.(\d)[af]?", word):
            found.add(int(match[1] + match[2]))
        else:
            raise Unavailable(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}, which is no architecture; "
                'write it like "8.0;9.0", or unset it'
            )
    return _supported(found, "TORCH_CUDA_ARCH_LIST")


def _supported(found: set[int], source: str) -> tuple[int, ...]:
    if found and max(found) < OLDEST:
        raise Unavailable(
            f"the kernels need sm_{OLDEST} (Ampere) or newer, and the newest in {source} is "
            f'sm_{max(found)}; use backend="torch" there'
        )
    return tuple(sorted(arch for arch in found if arch >= OLDEST))
