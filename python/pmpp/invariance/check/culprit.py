"""Finds the first call whose output follows the batch while its inputs do not.

A sequence's run alone is recorded as hashes, and the batch's run is compared with them as it goes.
Calls are matched by module, function and count. They are seen as torch functions, which unlike
dispatcher ops are the same for one row and for many, and which choose the same kernels if watched.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from pmpp.invariance.check.rows import Part, digest, tensors_in

#: Given a key and some tensors, says whether they differ from those of the other run.
_Observe = Callable[[Hashable, list[tuple[str, torch.Tensor]]], bool]
#: The path under which a torch function's first argument is observed.
_FIRST_OPERAND = "['args'][0]"


def find_culprit(
    root: torch.nn.Module | None, alone: Callable[[], Any], together: Callable[[], Any], part: Part
) -> tuple[str | None, str | None]:
    """The names of the module and of the function, as far as they can be found."""
    seen: dict[Hashable, tuple[torch.Size, int]] = {}

    def record(key: Hashable, tensors: list[tuple[str, torch.Tensor]]) -> bool:
        seen.update({(key, path): (x.shape, digest(x)) for path, x in tensors})
        return False

    def differs(key: Hashable, tensors: list[tuple[str, torch.Tensor]]) -> bool:
        for path, x in tensors:
            if (key, path) in seen:
                shape, expected = seen[key, path]
                matches = (digest(each) == expected for each in part.candidates(x, shape))
                first = next(matches, None)
                # A padded run may make more calls. If first operands do not fit, these are no pair.
                is_another_call = first is None and path == _FIRST_OPERAND
                if is_another_call or (first is False and not any(matches)):
                    return True
        return False

    modules = {} if root is None else dict(root.named_modules())
    with _Watcher(record).watching(modules):
        alone()
    with _Watcher(differs).watching(modules) as watcher:
        together()
    return watcher.culprit or (None, None)


class _Watcher(TorchFunctionMode):
    def __init__(self, observe: _Observe) -> None:
        super().__init__()
        self.culprit: tuple[str, str | None] | None = None
        self._observe = observe
        self._is_observing = False
        self._counts: collections.Counter[Hashable] = collections.Counter()
        #: The modules being run: name, key of the call, and whether its inputs differed.
        self._stack: list[tuple[str, Hashable, bool]] = [("", (), False)]

    @contextlib.contextmanager
    def watching(self, modules: Mapping[str, torch.nn.Module]) -> Iterator["_Watcher"]:
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    before = partial(self._enter, name)
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
            yield stack.enter_context(self)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if self.culprit or self._is_observing or name == "__get__" or "empty" in name:
            return function(*args, **kwargs)
        module, call, _ = self._stack[-1]
        key = self._key(call, name)
        is_spoiled = self._differs((key, "in"), {"args": args, "kwargs": kwargs})
        result = function(*args, **kwargs)
        if not is_spoiled and self._differs((key, "out"), result, floats_only=True):
            self.culprit = module, resolve_name(function) or name
        return result

    def _enter(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        key = self._key(name)
        self._stack.append((name, key, self._differs((key, "in"), (args, kwargs))))

    def _leave(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        """Catches what is no torch function, such as a Triton kernel."""
        name, key, is_spoiled = self._stack.pop()
        if not is_spoiled and self._differs((key, "out"), result, floats_only=True):
            self.culprit = name, None

    def _key(self, *parts: Hashable) -> Hashable:
        self._counts[parts] += 1
        return *parts, self._counts[parts]

    def _differs(self, key: Hashable, value: Any, floats_only: bool = False) -> bool:
        """Masks and indices may well describe the whole batch, so they are never blamed."""
        if self.culprit:
            return False
        self._is_observing = True
        try:
            tensors = [
                (path, x)
                for path, x in tensors_in(value)
                if not isinstance(x, torch.nn.Parameter)
                and (x.is_floating_point() or not floats_only)
            ]
            return self._observe(key, tensors)
        finally:
            self._is_observing = False
