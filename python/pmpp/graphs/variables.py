"""The variables that a function's own code names: those of its closure, and globals."""

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

#: Gives some values in a fixed order. Raises `TypeError` or `ValueError` if their holder is gone.
Reader = Callable[[], list[Any]]

#: Longer containers are not checked for changes, because that would slow every replay.
LONGEST = 64


class Variables:
    def __init__(self, fn: Any) -> None:
        while isinstance(fn, functools.partial):
            fn = fn.func
        function = inspect.unwrap(getattr(fn, "__func__", fn))
        self._cells: list[types.CellType] = []
        self._globals: dict[str, Any] = {}
        self._global_names: list[str] = []
        self._attribute_names: frozenset[str] = frozenset()
        if isinstance(function, types.FunctionType):
            self._cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
            self._globals = function.__globals__
            self._global_names = [*self._globals.keys() & _names(function.__code__, "LOAD_GLOBAL")]
            self._attribute_names = _names(function.__code__, "LOAD_ATTR")

    def __call__(self) -> list[Any]:
        values = [cell.cell_contents for cell in self._cells]
        values += map(self._globals.get, self._global_names)
        return values

    def contents(self) -> Iterator[Reader]:
        """For each list, tuple or dict, its items. For an object, the attributes that are named."""
        for index, value in enumerate(self()):
            if isinstance(value, list | tuple | dict):
                if len(value) <= LONGEST:
                    yield functools.partial(self._items, index)
            elif names := [name for name in self._attribute_names if _is_setting(value, name)]:
                yield functools.partial(self._attributes, index, names)

    def _items(self, index: int) -> list[Any]:
        value = self()[index]
        return [*value, *value.values()] if isinstance(value, dict) else [*value]

    def _attributes(self, index: int, names: list[str]) -> list[Any]:
        return [*map(vars(self()[index]).get, names)]


def _is_setting(owner: object, name: str) -> bool:
    """Functions, classes and submodules are no settings, so that `torch.add` costs no check."""
    members = getattr(owner, "__dict__", {})
    return name in members and not (callable(members[name]) or inspect.ismodule(members[name]))


@functools.lru_cache(256)
def _names(code: types.CodeType, instruction: str) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == instruction}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names(constant, instruction)
    return frozenset(names)
