"""grayscale on CPU tensors, with one thread. The other ops run torch's own kernels there."""

from dataclasses import dataclass
from functools import partial

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.groups.grayscale import torchvision_peer
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed


@dataclass(frozen=True)
class CpuCase(Case):
    height: int
    width: int
    planar: bool
    standard: str | None
    packages = ("torchvision",)

    @property
    def name(self) -> str:  # type: ignore[override]
        size = f"{self.height}x{self.width}{' planar' * self.planar}"
        return f"CPU grayscale {size}, {self.standard or 'default'}"

    def measure(self, machine: Machine, result: Measurement) -> None:
        sizes = [machine.size(self.height), machine.size(self.width)]
        image = machine.values([3, *sizes] if self.planar else [*sizes, 3], torch.uint8, "cpu")
        image = image.movedim(0, -1) if self.planar else image
        ours = partial(pmpp.grayscale, image, standard=self.standard)
        peer, threads = partial(torchvision_peer()["torchvision"], image), torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            calls = result.correct({"auto": ours}, partial(compare, expected=peer()))
            result.timer, result.seconds = "cpu", machine.timers.cpu({**calls, "torchvision": peer})
        finally:
            torch.set_num_threads(threads)


GROUPS = [
    Group(
        "cpu-grayscale",
        "uint8 on one CPU thread, against torchvision",
        [
            CpuCase(*size, planar, standard)
            for size in [(224, 224), (1080, 1920)]
            for planar in (False, True)
            for standard in (None, "pillow", "opencv", "torchvision")
        ],
        [Speed("minimum", 0.8, "torchvision")],
    ),
]
