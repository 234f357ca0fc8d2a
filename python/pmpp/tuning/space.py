"""What tuning needs to know of an op, which `triton_ops/<op>/space.py` tells it."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Protocol, cast

from pmpp.problems.card import Card

#: An op's frozen `Config`.
Config = Any
#: `launch(out, *tensors, **options)`, from an op's `prepare`.
Kernel = Callable[..., None]


class Space(Protocol):
    #: Every field of the op's `Config`, with all the values that tuning may give it.
    VALUES: Mapping[str, Sequence[object]]
    Config: Callable[..., Any]

    def default(self, problem: Any, card: Card) -> Any: ...

    def bucket(self, problem: Any, card: Card) -> str | None:
        """Names the problems that share a config; None if this one is not tuned.

        Tables store these names, so one must never change its meaning.
        """

    def admits(self, problem: Any, card: Card, config: Any) -> bool:
        """Whether a config of `VALUES` fits the card, and gives this problem the default's bits."""

    def shapes(self, problem: Any, card: Card) -> Iterable[Any]:
        """The first stage of a search: blocks and warps."""

    def details(self, problem: Any, card: Card, config: Any) -> Iterable[Any]:
        """The second stage: small changes to the winner of the first."""


def space_of(op: str) -> Space:
    return cast(Space, importlib.import_module(f"pmpp.triton_ops.{op}.space"))


def prepare(op: str, problem: object, card: Card, config: Config = None) -> Kernel:
    return importlib.import_module(f"pmpp.triton_ops.{op}").prepare(problem, card, config)


def admitted(op: str, problem: object, card: Card, configs: Iterable[Config]) -> list[Config]:
    """Those of `configs` that tuning may pick for `problem`, each once."""
    space = space_of(op)
    return [
        config
        for config in dict.fromkeys(configs)
        if all(value in space.VALUES[name] for name, value in asdict(config).items())
        and space.admits(problem, card, config)
    ]


def changes(config: Config, start: Config) -> dict[str, object]:
    """The fields in which `config` differs from `start`."""
    return {name: value for name, value in asdict(config).items() if value != getattr(start, name)}
