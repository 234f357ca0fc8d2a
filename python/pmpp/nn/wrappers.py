"""Makes wrappers of a layer's `forward` follow a change of the layer's class.

A wrapper, such as one of accelerate's hooks, keeps the bound method that it replaced. That method
belongs to the old class, so the layer would go on running it.
"""

import functools
import types
from typing import Any

import torch


def rebind(layer: torch.nn.Module, old_class: type[torch.nn.Module]) -> bool:
    """Points wrappers at the present class's `forward`, and says whether calls surely reach it."""
    if "forward" not in vars(layer):
        return True
    search = _Search(layer, old_class)
    search.in_dict(vars(layer))
    return search.found


class _Search:
    """Replaces the old method wherever callables keep state: attributes, closures and defaults."""

    def __init__(self, layer: torch.nn.Module, old_class: type[torch.nn.Module]) -> None:
        self._new = types.MethodType(type(layer).forward, layer)
        self._methods = types.MethodType(old_class.forward, layer), self._new
        self._visited: dict[int, Any] = {}
        self.found = False

    def in_dict(self, members: dict[Any, Any]) -> None:
        for name, value in members.items():
            if (rebound := self._rebound(value)) is not value:
                members[name] = rebound

    def _rebound(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            if value in self._methods:
                self.found = True
                return self._new
            self._enter(value.__func__)
            self._enter(value.__self__)
        elif callable(value):
            self._enter(value)
        return value

    def _enter(self, holder: Any) -> None:
        if id(holder) in self._visited or isinstance(holder, type | torch.nn.Module):
            return
        self._visited[id(holder)] = holder
        self.in_dict(getattr(holder, "__dict__", {}))
        if isinstance(holder, types.FunctionType):
            self._in_function(holder)
        elif isinstance(holder, functools.partial):
            self.in_dict(holder.keywords)
            function, *arguments = map(self._rebound, (holder.func, *holder.args))
            state = function, tuple(arguments), holder.keywords, vars(holder)
            holder.__setstate__(state)  # type: ignore[attr-defined]

    def _in_function(self, function: types.FunctionType) -> None:
        self.in_dict(function.__kwdefaults__ or {})
        if function.__defaults__:
            function.__defaults__ = tuple(map(self._rebound, function.__defaults__))
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # Not empty.
                cell.cell_contents = self._rebound(cell.cell_contents)
