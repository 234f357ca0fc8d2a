"""Makes `torch.compile` depend on process-wide state of pmpp's. Importing this imports Dynamo.

Dynamo's list of global guards is closed, and from torch 2.12 a setting holds for one thread only.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch._dynamo
import torch._inductor.config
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


@contextlib.contextmanager
def _forced(config: Any, name: str, value: object, applies: Callable[[], bool]) -> Iterator[None]:
    """Inside, a compiler's setting has this value on each thread for which `applies()` holds."""
    entry = config._config[name]
    kind, before = type(entry), entry.env_value_force
    forced = property(lambda _: value if applies() else before)
    entry.__class__ = type(kind.__name__, (kind,), {"env_value_force": forced})
    try:
        yield
    finally:
        entry.__class__ = kind


def tagged_graphs(tag: str, applies: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Inside, the key of each graph on disk holds `tag`."""
    config = torch.compiler.config
    return _forced(config, "cache_key_tag", config.cache_key_tag + tag, applies)


@contextlib.contextmanager
def eager_rounding(applies: Callable[[], bool]) -> Iterator[None]:
    """Inside, Inductor rounds after each op, fused or not.

    Newer versions answer that setting by pointing Triton at the CUDA toolkit's libdevice for the
    rest of the process, or warn if there is none. They now do so only if the user has asked for it.
    """
    from torch._inductor.runtime import compile_tasks

    config: Any = torch._inductor.config
    name, is_users = "_set_triton_libdevice_path_impl", config.emulate_precision_casts
    switch_libdevice = getattr(compile_tasks, name, lambda: None)

    def switch_if_asked() -> None:
        if is_users or config.eager_numerics.use_pytorch_libdevice or not applies():
            switch_libdevice()

    with (
        _forced(config, "emulate_precision_casts", True, applies),
        mock.patch.object(compile_tasks, name, switch_if_asked, create=True),
    ):
        yield
