"""A call's inputs as sequences, which its attention mask and its positions mark out."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pmpp.invariance.check.rows import Part, map_tensors, tensors_in

#: The inputs that have a meaning, under their names in `transformers`.
MASK, POSITIONS, LENGTHS = "attention_mask", "position_ids", ("cu_seq_lens_q", "cu_seq_lens_k")


class Batch:
    def __init__(self, model: Callable[..., Any], inputs: Any, kwargs: dict[str, Any]) -> None:
        self.model = model
        root = getattr(model, "__self__", model)  # For a method such as `model.generate`.
        self.root = root if isinstance(root, torch.nn.Module) else None
        self.method = getattr(model, "__name__", "forward")
        self.is_forward = self.root is not None and self.method in ("forward", "__call__")
        self.config = getattr(self.root, "config", None)
        self._inputs, self._kwargs = [*zip(_names(model), inputs, strict=False)], kwargs
        self.named: dict[str, torch.Tensor] = {}
        self._map(self.named.setdefault)
        tensors = [x for _, x in tensors_in((inputs, kwargs)) if x.dim()]
        self.count = len(tensors[0]) if tensors else 0

        mask, positions = self.named.get(MASK), self.named.get(POSITIONS)
        #: The places in a row. It is 0 if no input has an axis of tokens.
        self.width = next((x.shape[1] for x in tensors if x.dim() > 1), 0)
        if positions is not None and positions.shape not in self._shapes((1, self.count)):
            positions = None
        if mask is not None and (mask.shape not in self._shapes((self.count,)) or mask.min() < 0):
            mask = None
        #: Each sequence's tokens, or nothing if every row is one whole sequence.
        self.sequences = self._find_sequences(mask, positions)
        self.is_packed = any(each.is_shared for each in self.sequences)
        self.has_unread_mask = MASK in self.named and mask is None and not self.is_packed

    def whole_rows(self) -> list[Part]:
        return [Part(row, self.count) for row in range(self.count)]

    def call(self, part: Part | None = None, /, **changes: Any) -> Callable[[], Any]:
        """The model's call on a copy of `part`, or of the whole batch. A change may be None."""

        def cut(name: str, x: torch.Tensor) -> torch.Tensor | None:
            if name in changes:
                return changes[name]
            return (x if part is None else self._cut(part, name, x)).clone()

        args, kwargs = self._map(cut)
        added = {
            name: value
            for name, value in changes.items()
            if name not in self.named and value is not None
        }
        return partial(self.model, *args, **{**kwargs, **added})

    def _map(self, function: Callable[[str, torch.Tensor], Any]) -> tuple[list[Any], Any]:
        args = [map_tensors(function, value, name) for name, value in self._inputs]
        return args, map_tensors(function, self._kwargs)

    def _shapes(self, counts: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(count, self.width) for count in counts if count and self.width]

    def _find_sequences(
        self, mask: torch.Tensor | None, positions: torch.Tensor | None
    ) -> list[Part]:
        lengths = self.named.get(LENGTHS[0]) if self.count == 1 else None
        starts, found = set(() if lengths is None else lengths.tolist()), []
        for row in range(self.count):
            places = range(self.width) if mask is None else mask[row].nonzero()[:, 0].tolist()
            own = (
                range(self.width) if positions is None else positions[row % len(positions)].tolist()
            )
            runs = [[*places[:1]]] if places else []
            for before, at in itertools.pairwise(places):
                if at in starts or own[at] <= own[before]:
                    runs.append([])
                runs[-1].append(at)
            found += [Part(row, self.count, tuple(run), self.width, len(runs) > 1) for run in runs]
        return found if any(len(each.tokens) < self.width for each in found) else []

    def _cut(self, part: Part, name: str, x: torch.Tensor) -> torch.Tensor:
        if name in LENGTHS and part.tokens:
            return x.new_tensor([0, len(part.tokens)])
        # Vision-language models have several positions for a token, along a first axis.
        rows = 1 if name == POSITIONS and x.shape[1:] == (self.count, self.width) else 0
        has_rows = x.dim() > rows and x.shape[rows] == self.count
        x = x.narrow(rows, part.row, 1) if has_rows else x
        is_target = name == "labels" and getattr(self.config, "is_encoder_decoder", False)
        if not part.tokens or is_target or name.startswith("decoder_"):
            return x
        if has_rows or name in (MASK, POSITIONS):
            for axis in (2, 3) if name == MASK and x.dim() == 4 else (rows + 1,):
                if x.dim() > axis and x.shape[axis] == self.width:
                    x = x.index_select(axis, torch.tensor(part.tokens, device=x.device))
        return x


def _names(model: Any) -> Any:
    """The names of the model's positional parameters, and then empty ones."""
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return itertools.repeat("")
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return itertools.chain(names, itertools.repeat(""))
