"""A plan: the launches that serve one problem, in the text form that `csrc/bindings` reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Value = int | float | str | torch.dtype
Settings = Mapping[str, Value | Sequence[Value]]

#: What plans and shardings call an op's results, in order.
RESULTS = ("out", "second", "third", "fourth")
_LAYOUT_SETTINGS = {name: (f"{name}_shape", f"{name}_strides", f"{name}_dtype") for name in RESULTS}


class Buffer(NamedTuple):
    """An address: an argument's name, one of `RESULTS` or "scratch", plus a count of bytes."""

    name: str
    offset: int = 0


@dataclass(frozen=True)
class Step:
    """One launch. `kernel` names a variant in `csrc/variants.py`, which reads `settings`."""

    kernel: str
    buffers: Sequence[Buffer]
    settings: Settings

    def line(self) -> str:
        names, offsets = zip(*self.buffers, strict=True)
        return _line(self.kernel, {"buffers": ",".join(names), "offsets": offsets, **self.settings})


@dataclass(frozen=True)
class Plan:
    """Launches in order, and the bytes of scratch memory they share."""

    steps: Sequence[Step]
    scratch: int = 0

    def text(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        *others: Sequence[Any],
    ) -> str:
        """One line for the memory a call needs, then one for each step.

        Each of `others` starts with the shape, strides and dtype of a further result.
        """
        memory: dict[str, Value | Sequence[Value]] = {"scratch": self.scratch}
        for name, result in zip(RESULTS, ((shape, strides, dtype), *others), strict=False):
            memory.update(zip(_LAYOUT_SETTINGS[name], result, strict=False))
        return "\n".join([_line("memory", memory), *(step.line() for step in self.steps)])


def _text(value: Any) -> str:
    if isinstance(value, int):
        return int.__repr__(value)  # Unlike `str`, it gives digits for a bool or an enum too.
    if isinstance(value, str):
        return value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, float):
        return value.hex()
    try:  # Every new size comes through here, and most lists hold only integers.
        return ",".join(map(int.__repr__, value))
    except TypeError:
        return ",".join(map(_text, value))


def _line(head: str, settings: Settings) -> str:
    fields = [f"{name}={x if type(x) is int else _text(x)}" for name, x in settings.items()]
    return " ".join([head, *fields])
