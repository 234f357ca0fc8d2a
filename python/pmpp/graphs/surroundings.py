"""What a graph takes for granted beyond its arguments: modules, objects and variables.

All of it is checked before each replay, and none of it is kept alive.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from pmpp.graphs.options import is_plain_data, options_of, values_in
from pmpp.graphs.variables import Reader, Variables
from pmpp.torch_private.graphs import MODULE_TABLES, dict_version


class Attributes:
    """Reads some objects' attributes, and for a module its parameters, submodules and hooks."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._owners: list[weakref.ref[Any]] = []
        self._names: list[str] = []
        self._empty_tables: list[dict[Any, Any]] = []  # Holding these keeps no value alive.
        for owner in objects:
            names = MODULE_TABLES if isinstance(owner, torch.nn.Module) else ()
            for name in "__dict__", *names:
                if not isinstance(table := getattr(owner, name, None), dict):
                    continue
                if table or name == "__dict__":
                    self._owners.append(weakref.ref(owner))
                    self._names.append(name)
                else:
                    self._empty_tables.append(table)

    def __call__(self) -> list[Any]:
        tables = *self._tables(), *self._empty_tables
        classes = [type(owner()) for owner in self._owners]
        return [*classes, *itertools.chain.from_iterable(map(dict.values, tables))]

    def stamp(self) -> list[int]:
        """Changes with each write to an attribute, and is far quicker to read than the values."""
        return [*map(dict_version, (*self._tables(), *filter(None, self._empty_tables)))]

    def _tables(self) -> Iterator[dict[Any, Any]]:
        return map(getattr, [owner() for owner in self._owners], self._names)


class Bindings:
    """A snapshot of a reader's values. Those that a run changed from `before` are not checked."""

    def __init__(self, read: Reader, before: list[Any], owners: Collection[object] = ()) -> None:
        self._read, values = read, read()
        self._count = len(values)
        before = before if len(before) == len(values) else values
        #: Whether the run left some variable with another tensor, which no replay would do.
        self.has_moved_tensors = any(
            old is not new and isinstance(new, torch.Tensor)
            for old, new in zip(before, values, strict=True)
        )
        self._is_steady = [*map(operator.is_, before, values)]
        values = [*itertools.compress(values, self._is_steady)]
        self._identities = [*map(id, values)]
        self.is_empty = not (values or owners)
        # Plain values are kept alive, because a new object could reuse a freed one's `id`.
        self._constants = [*filter(is_plain_data, values)]
        self.freed: list[Any] = []
        self._references = []
        for value in (*values, *owners):
            with contextlib.suppress(TypeError):
                self._references.append(weakref.ref(value, self.freed.append))

    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self._read() if isinstance(value, torch.Tensor)]

    def is_intact(self) -> bool:
        try:
            values = self._read()
        except (TypeError, ValueError):
            return False
        return (
            not self.freed
            and len(values) == self._count
            and [*map(id, itertools.compress(values, self._is_steady))] == self._identities
        )


class _StampedBindings(Bindings):
    """Compares the values only after a write to some attribute."""

    def __init__(self, read: Attributes, before: list[Any], owners: Collection[object]) -> None:
        super().__init__(read, before, owners)
        self._read_stamp, self._stamp = read.stamp, read.stamp()

    def is_intact(self) -> bool:
        if self.freed:
            return False
        if (stamp := self._read_stamp()) != self._stamp:
            if not super().is_intact():
                return False
            self._stamp = stamp
        return True


class Surroundings:
    """Made before a function runs, to tell what the run changes from what it relies on."""

    def __init__(self, fn: Callable[..., Any], arguments: Iterable[object]) -> None:
        variables = Variables(fn)
        self._variables = variables, variables()
        self._contents = [(read, read()) for read in variables.contents()]
        named = (value for value in variables() if isinstance(value, torch.nn.Module))
        self._objects = {
            id(each): each
            for root in (*arguments, *named)
            for each in (root.modules() if isinstance(root, torch.nn.Module) else (root,))
        }
        attributes = Attributes(self._objects.values())
        self._attributes = attributes, attributes()
        self._options = [(each, [*each]) for each in options_of(self._objects.values())]

    def bindings(self, called: Mapping[int, torch.nn.Module]) -> list[Bindings]:
        """After the run, given the modules that it called, by identity."""
        others = [module for key, module in called.items() if key not in self._objects]
        # What the run made longer is a log, and not something that it relies on.
        steady = [(each, before) for each, before in self._options if len(each) == len(before)]
        read_options = functools.partial(values_in, [each for each, _ in steady])
        found = [
            Bindings(read_options, values_in(before for _, before in steady)),
            Bindings(*self._variables),
            _StampedBindings(*self._attributes, self._objects.values()),
            _StampedBindings(Attributes(others), [], others),
        ]
        for read, before in self._contents:
            with contextlib.suppress(TypeError, ValueError):
                if len(read()) == len(before):
                    found.append(Bindings(read, before))
        return found
