"""What `custom_kernel(data)` takes, for each op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Contract:
    leaderboard: str
    dtype: torch.dtype
    #: The items of `data`, named as plans name them, each with its shape. A word is any size,
    #: and the same wherever it appears.
    shapes: Mapping[str, tuple[str | int, ...]]
    #: The library's defaults: for the op's optional tensors, and for its options.
    absent: tuple[None, ...]
    options: Mapping[str, Any]
    #: Whether `out` may be one of the inputs.
    in_place: bool = False

    def __str__(self) -> str:
        items = (f"{name}: {' x '.join(map(str, shape))}" for name, shape in self.shapes.items())
        return f"({', '.join(items)}), all contiguous {self.dtype}"

    def arguments(self, data: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
        """In the order of the library's `describe` and launch functions."""
        return (data[-1], *data[:-1], *self.absent)

    def check(self, data: Any, device_type: str = "cuda") -> None:
        """Raises unless the kernels can serve `data`."""
        if not isinstance(data, tuple | list):
            raise TypeError(self._refusal(f"data is a {type(data).__name__}"))
        if len(data) != len(self.shapes):
            raise ValueError(self._refusal(f"data has {len(data)} items"))
        tensors = dict(zip(self.shapes, data, strict=True))
        sizes: dict[str | int, int] = {}
        for name, tensor in tensors.items():
            self._check_tensor(name, tensor, sizes)
        out = tensors.pop("out")
        if out.device.type != device_type:
            raise ValueError(self._refusal(f"out is on {out.device}, not on {device_type}"))
        for name, tensor in tensors.items():
            if tensor.device != out.device:
                raise ValueError(self._refusal(f"{name} is on {tensor.device}, not {out.device}"))
            distance = tensor.data_ptr() - out.data_ptr()
            if -tensor.nbytes < distance < out.nbytes and (distance or not self.in_place):
                raise ValueError(self._refusal(f"out overlaps {name} in memory"))

    def _check_tensor(self, name: str, tensor: Any, sizes: dict[str | int, int]) -> None:
        if type(tensor) is not torch.Tensor:
            raise TypeError(self._refusal(f"{name} is a {type(tensor).__name__}"))
        if tensor.is_nested or tensor.layout != torch.strided or tensor.is_neg():
            raise TypeError(self._refusal(f"{name} is nested, sparse or a negated view"))
        if tensor.dtype != self.dtype:
            raise TypeError(self._refusal(f"{name} has dtype {tensor.dtype}"))
        wanted = self.shapes[name]
        if tensor.dim() != len(wanted) or any(
            size != (word if isinstance(word, int) else sizes.setdefault(word, size))
            for word, size in zip(wanted, tensor.shape, strict=True)
        ):
            known = "".join(f", {word} = {size}" for word, size in sizes.items())
            raise ValueError(self._refusal(f"{name} has shape {tuple(tensor.shape)}{known}"))
        if not tensor.is_contiguous():
            raise ValueError(self._refusal(f"{name} has strides {tensor.stride()}"))

    def _refusal(self, reason: str) -> str:
        return f"custom_kernel takes {self}, but {reason}"


CONTRACTS = {
    "vadd": Contract(
        "vectoradd_v2",
        torch.float16,
        {"a": ("M", "N"), "b": ("M", "N"), "out": ("M", "N")},
        absent=(),
        options={"alpha": 1},
        in_place=True,
    ),
    "grayscale": Contract(
        "grayscale_v2",
        torch.float32,
        {"image": ("H", "W", 3), "out": ("H", "W")},
        absent=(),
        options={
            "channel_dim": -1,
            "keepdim": False,
            "bgr": False,
            "standard": None,
            "weights": None,
            "out_dtype": None,
        },
    ),
    "matmul": Contract(
        "matmul_v2",
        torch.float16,
        {"a": ("M", "K"), "b": ("K", "N"), "out": ("M", "N")},
        absent=(None, None),
        options={"activation": None, "out_dtype": None, "batch_invariant": True},
    ),
}
