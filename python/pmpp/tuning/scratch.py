"""Random copies of a call's tensors, so that tuning touches none of the user's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pmpp.core.geometry import misalignment, round_up
from pmpp.core.overlap import span
from pmpp.core.triton import Kernel

#: Guard bytes around each tensor, so that a stray write counts as a wrong result. Being a multiple
#: of 16, they keep the tensor's alignment.
_MARGIN = 256


class Scratch:
    """Random tensors laid out as `out` and `inputs` are, which may be meta tensors."""

    def __init__(
        self,
        out: torch.Tensor,
        inputs: Sequence[torch.Tensor | None],
        options: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self.device, self._models, self._options = device, (out, inputs), options
        self.bytes = sum(span(each) for each in (out, *inputs) if each is not None)
        self._fill()

    def another(self) -> "Scratch":
        """The same values in other memory."""
        other = copy.copy(self)
        other._fill()
        return other

    def run(self, kernel: Kernel) -> None:
        kernel(self._out, *self._inputs, **self._options)

    def result(self, kernel: Kernel) -> torch.Tensor:
        """Runs `kernel`, and gives a view of `out` with its guard bytes. Unwritten ones are NaN."""
        self._written.fill_(0xFF)
        self.run(kernel)
        return self._written.view(torch.int64)

    def _fill(self) -> None:
        out, inputs = self._models
        generator = torch.Generator(self.device).manual_seed(0)  # The user's seed is kept.
        self._written = self._memory(out)
        self._out = _view(self._written, out)
        self._inputs = [self._random(each, generator) for each in inputs]

    def _memory(self, model: torch.Tensor) -> torch.Tensor:
        size = round_up(span(model), _MARGIN) + 2 * _MARGIN
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _random(
        self, model: torch.Tensor | None, generator: torch.Generator
    ) -> torch.Tensor | None:
        if model is None or (model.is_cpu and self.device.type != "cpu"):
            return model  # A scalar on the host, which only the launcher reads.
        memory = self._memory(model)
        if model.dtype.is_floating_point:
            memory.view(model.dtype).normal_(generator=generator)
        else:
            memory.random_(2 if model.dtype == torch.bool else 256, generator=generator)
        return _view(memory, model)


def _view(memory: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    offset = (_MARGIN + misalignment(model)) // model.element_size()
    return memory.view(model.dtype).as_strided(model.shape, model.stride(), offset)
