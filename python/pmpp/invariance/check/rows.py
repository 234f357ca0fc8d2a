"""Finds the tensors in a value, and the part of a tensor that belongs to one sequence."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The dense tensors in nested sequences, mappings and dataclasses, each with its path."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta):
            yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(each, f"{path}[{key!r}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name), f"{path}.{field.name}")


def map_tensors(function: Callable[[str, torch.Tensor], Any], value: Any, name: str = "") -> Any:
    """Replaces each tensor with `function(name, tensor)`, where `name` is its nearest key."""
    if isinstance(value, torch.Tensor):
        return function(name, value)
    if next(tensors_in(value), None) is None:
        return value
    kind: Any = type(value)
    if isinstance(value, Mapping):
        return kind({key: map_tensors(function, each, str(key)) for key, each in value.items()})
    if isinstance(value, tuple | list):
        items = [map_tensors(function, each, name) for each in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    names = [field.name for field in dataclasses.fields(value) if field.init]
    return dataclasses.replace(
        value, **{n: map_tensors(function, getattr(value, n), n) for n in names}
    )


@dataclasses.dataclass(frozen=True)
class Part:
    """One of `count` rows, or only the tokens at some of that row's `width` places."""

    row: int
    count: int
    tokens: tuple[int, ...] = ()
    width: int = 0
    #: Whether the row holds other sequences too.
    is_shared: bool = False

    def candidates(self, whole: torch.Tensor, shape: Sequence[int]) -> Iterator[torch.Tensor]:
        """The pieces of `whole` that could be what this part gives alone, which has `shape`."""
        whole = self.without_other_tokens(whole, shape)
        return _row_candidates(whole, shape, self.row, self.count)

    def without_other_tokens(self, whole: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Cuts each axis of tokens. It is `whole` itself if there is none."""
        kept, has_passed_batch = len(self.tokens), self.count == 1
        if kept == self.width or whole.dim() != len(shape):
            return whole
        for axis, (size, alone) in enumerate(zip(whole.shape, shape, strict=True)):
            if not has_passed_batch and (size, alone) == (self.count, 1):
                has_passed_batch = True
            elif size >= self.width and size - alone == self.width - kept:
                # As in the result of `generate`, more tokens may follow the row's own.
                index = torch.tensor([*self.tokens, *range(self.width, size)], device=whole.device)
                whole = whole.index_select(axis, index)
            elif alone and size * kept == self.count * self.width * alone and alone % kept == 0:
                merged = whole.unflatten(axis, (self.count, self.width, -1))
                index = torch.tensor(self.tokens, device=whole.device)
                whole = merged.index_select(axis + 1, index).flatten(axis, axis + 2)
        return whole


def _row_candidates(
    whole: torch.Tensor, shape: Sequence[int], row: int, count: int
) -> Iterator[torch.Tensor]:
    """A model may have merged the batch with axes before and after it. The usual way is first."""
    if whole.dim() == len(shape) + 1:  # Alone, the batch axis was squeezed away.
        for axis, size in enumerate(whole.shape):
            if size == count and whole.select(axis, row).shape == tuple(shape):
                yield whole.select(axis, row)
    elif whole.dim() == len(shape):
        axes = [axis for axis, size in enumerate(shape) if whole.shape[axis] != size]
        if not axes:
            yield whole
        elif len(axes) == 1 and whole.shape[axis := axes[0]] == count * shape[axis]:
            for outer in range(1, shape[axis] + 1):
                if shape[axis] % outer == 0:
                    split = whole.unflatten(axis, (outer, count, shape[axis] // outer))
                    yield split.select(axis + 1, row).reshape(shape)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of each element, a row for each."""
    flat = tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return flat.view(-1).view(torch.uint8).view(tensor.numel(), tensor.element_size())


def digest(tensor: torch.Tensor) -> int:
    """A hash of the bits, made on the tensor's device."""
    words = bits(tensor).view(-1)
    words = words.view(torch.int16) if len(words) % 2 == 0 else words
    weights = torch.arange(1, len(words) + 1, device=tensor.device) * 0x2545F4914F6CDD1D
    return int((((weights ^ weights >> 29) * 0x369DEA0F31A53F85 | 1) * words).sum())
