"""Adds a guard to every graph, as Dynamo's list of global guards is closed. This imports Dynamo."""

import functools
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch._dynamo.guards import GuardBuilder


def guard_every_graph(read: Callable[[], bool], name: str) -> None:
    """From now on, a graph runs only while `read()` gives what it gave when it was compiled.

    Graphs from before this call have no such guard, so they are dropped.
    """
    add_torch_guards = GuardBuilder.GLOBAL_STATE

    @functools.wraps(add_torch_guards)
    def add_guards(builder: Any, guard: Any) -> None:
        add_torch_guards(builder, guard)
        seen = read()
        builder.guard_manager.root.add_lambda_guard(
            lambda _: read() is seen, [f"{name} is {seen}"], guard.user_stack
        )

    GuardBuilder.GLOBAL_STATE = add_guards  # type: ignore[assignment]
    if torch._dynamo.convert_frame.input_codes.seen:
        torch._dynamo.reset_code_caches()
