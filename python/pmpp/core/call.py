"""One call of an op with its defaults filled in, and the checks that all ops share."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pmpp.core import backends, overlap
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree
from pmpp.torch_private.dispatch import Overload, parse_arguments
from pmpp.torch_private.tensors import is_differentiated, is_plain, shares_storage

_REAL_DTYPES = (
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


@functools.cache
def _parameters(arguments: str) -> tuple[dict[str, bool], dict[str, Any]]:
    """Whether each tensor may be absent, and each option's default."""
    parsed = parse_arguments(arguments)
    tensors = {each.name: str(each.type) != "Tensor" for each in parsed if not each.kwarg_only}
    return tensors, {each.name: each.default_value for each in parsed if each.kwarg_only}


@dataclass(frozen=True)
class Call:
    """The arguments of a call, other than `out`."""

    op: Op
    #: By name, in the schema's order; None where absent.
    tensors: dict[str, torch.Tensor | None]
    options: dict[str, Any]
    backend: str

    @staticmethod
    def bind(op: Op, args: Sequence[torch.Tensor | None], kwargs: Mapping[str, Any]) -> "Call":
        """From what the dispatcher hands a kernel, which leaves out arguments at their default."""
        parameters, defaults = _parameters(op.arguments)
        tensors = {}
        for index, (name, is_optional) in enumerate(parameters.items()):
            tensors[name] = tensor = args[index] if index < len(args) else None
            if tensor is None and not is_optional:
                raise TypeError(f"pmpp.{op.name}: {name} must be a tensor, not None")
        options = {**defaults, **kwargs}
        backend = options.pop("backend")
        return Call(op, tensors, options, backend)

    def __str__(self) -> str:
        """For the log."""
        tensors = (f"{name}={t.dtype}{list(t.shape)}" for name, t in self.present())
        return f"pmpp.{self.op.name}({', '.join(tensors)})".replace("torch.", "")

    def present(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, tensor) for name, tensor in self.tensors.items() if tensor is not None)

    def results(self, out: torch.Tensor | None = None) -> tuple[Result, ...]:
        """Checks all but what `refuse_clash` and `refuse_gradients` do. It reads no address."""
        for name, tensor in (*self.present(), ("out", out)):
            if tensor is not None:
                self._check_dense(name, tensor)
        results = self.op.unpack(self.op.check(*self.tensors.values(), **self.options))
        backends.check(self.op, self.backend, results[0].device)
        if out is not None:
            self._check_out(out, results[0])
        return results

    def check(self, out: torch.Tensor | None = None) -> Result:
        """The first of `results`."""
        return self.results(out)[0]

    def choose_backend(self, results: Sequence[Result]) -> str | None:
        """The back end to try first; None when there is nothing to compute."""
        device = results[0].device
        if device.type == "meta" or not any(all(result.shape) for result in results):
            return None
        return backends.choose(self.op, self.backend, device)

    def describe(self, out: torch.Tensor | tuple[torch.Tensor, ...]) -> Hashable:
        return self.op.describe(out, *self.tensors.values(), **self.options)

    def formula(self) -> Any:
        return self.op.evaluate(self.tensors.values(), self.options)

    def through(self, overload: Overload, **more: Any) -> Any:
        """Makes this call on `overload`."""
        return overload(*self.tensors.values(), **self.options, backend=self.backend, **more)

    def again(self, **changes: Any) -> Any:
        """Makes this call on `.default`, with some of its tensors or options changed."""
        tensors = [changes.pop(name, tensor) for name, tensor in self.tensors.items()]
        default = getattr(torch.ops.pmpp, self.op.name).default
        return default(*tensors, **{**self.options, **changes}, backend=self.backend)

    def clash(self, out: torch.Tensor) -> str | None:
        """The name of an input that writing `out` could overwrite before it is read."""
        for name, tensor in self.present():
            distance = _distance(out, tensor)
            if distance is None or not overlap.overlap(out, tensor, distance):
                continue
            if not (name in self.op.in_place and overlap.coincide(out, tensor, distance)):
                return name
        return None

    def refuse_clash(self, out: torch.Tensor) -> None:
        if name := self.clash(out):
            rule = f"be exactly {name} or " if name in self.op.in_place else ""
            raise ValueError(
                f"pmpp.{self.op.name}: out overlaps {name} in memory; "
                f"it must {rule}share no element with it"
            )

    def refuse_gradients(self, out: torch.Tensor) -> None:
        for name, tensor in (*self.present(), ("out", out)):
            if is_differentiated(tensor):
                raise RuntimeError(
                    f"pmpp.{self.op.name}: out= does not support automatic differentiation, but "
                    f"{name} requires grad or has a tangent; leave out= off, or detach {name}"
                )

    def _check_dense(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_nested or tensor.is_quantized:
            kind = "nested" if tensor.is_nested else f"quantized ({tensor.dtype})"
        elif tensor.layout != torch.strided:
            kind = str(tensor.layout)
        else:
            return
        raise TypeError(
            f"pmpp.{self.op.name}: {name} is a {kind} tensor; only dense tensors are supported"
        )

    def _check_out(self, out: torch.Tensor, result: Result) -> None:
        prefix = f"pmpp.{self.op.name}: out"
        if out.device != result.device:
            raise ValueError(f"{prefix} is on {out.device} but the result is on {result.device}")
        if out.dim() != len(result.shape) or not all(map(agree, out.shape, result.shape)):
            raise ValueError(
                f"{prefix} has shape {tuple(out.shape)} but the result has shape "
                f"{tuple(result.shape)}; out is never resized"
            )
        casts = self.op.casts_out and out.dtype in _REAL_DTYPES
        if out.dtype != result.dtype and not (casts and torch.can_cast(result.dtype, out.dtype)):
            hint = "; out_dtype sets the result's dtype" if "out_dtype" in self.options else ""
            raise TypeError(
                f"{prefix} has dtype {out.dtype}, which cannot take a result of {result.dtype}"
                + hint
            )
        if overlap.overlaps_itself(out) if _is_static(out) else _is_expanded(out):
            raise ValueError(
                f"{prefix} overlaps itself, with shape {tuple(out.shape)} and strides "
                f"{out.stride()}; each element needs memory of its own"
            )


def _is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride()))


def _is_expanded(tensor: torch.Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(type(s) is int and s == 0 and n > 1 and tensor.numel() > 0 for n, s in axes)


def _distance(out: torch.Tensor, tensor: torch.Tensor) -> int | None:
    """Bytes from `out`'s first element to `tensor`'s, if they could overlap and that is known."""
    if is_plain(out) and is_plain(tensor):
        return tensor.data_ptr() - out.data_ptr() if tensor.device == out.device else None
    if not (shares_storage(out, tensor) and _is_static(out) and _is_static(tensor)):
        return None
    start, out_start = (t.storage_offset() * t.element_size() for t in (tensor, out))
    return start - out_start if type(start) is type(out_start) is int else None
