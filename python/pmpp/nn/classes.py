"""Changes the class of a module in place."""

import sys
from typing import Any

import torch


def change_class(module: torch.nn.Module, old: type, new: type) -> bool:
    """Makes `module` a `new` if it is exactly an `old`, and says whether it did."""
    kind = _with_base(type(module), old, new)
    if changes := kind is not type(module):
        module.__class__ = kind
        # `pmpp.replay`, and Dynamo in torch 2.11, look at a class only after a write to the object.
        vars(module)["__class__"] = kind
        del vars(module)["__class__"]
    return changes


def _with_base(kind: type, old: type, new: type) -> Any:
    """`kind` with `old` replaced by `new`, also as the base of a class that torch generated.

    Parametrizations and `fully_shard` generate subclasses. A module's copies share such a class, so
    it is rebuilt rather than changed.
    """
    if kind is old:
        return new
    is_generated = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind
    if not (is_generated and kind.__module__.startswith("torch.") and issubclass(kind, old)):
        return kind
    bases = tuple(_with_base(base, old, new) for base in kind.__bases__)
    return kind if bases == kind.__bases__ else type(kind.__name__, bases, dict(vars(kind)))
