"""Keeps the graphs of `torch.compile` apart by mode, and makes Inductor's own code invariant."""

import contextlib
import functools
import hashlib
from pathlib import Path

from pmpp.invariance import state
from pmpp.registration.after_import import after_import


@functools.cache
def await_compiler() -> None:
    """Does nothing to a process until it imports Dynamo, which takes seconds."""
    after_import("torch._dynamo", _guard_graphs)


def _guard_graphs() -> None:
    from pmpp.torch_private import compiler_state

    def install(undo: contextlib.ExitStack) -> None:
        # Graphs on disk are found by what Dynamo traced, which the routes come after.
        tag = f"pmpp-invariant-{_digest_of_routes()}"
        undo.enter_context(compiler_state.tagged_graphs(tag, state.is_batch_invariant_enabled))
        # Otherwise a fused value skips its rounding, and what is fused follows the shapes.
        undo.enter_context(compiler_state.eager_rounding(state.is_batch_invariant_enabled))

    compiler_state.guard_every_graph(state.is_batch_invariant_enabled, "pmpp.batch_invariant")
    state.add_installer(install)


@functools.cache
def _digest_of_routes() -> str:
    """Attention's gradients are traced into the graphs too."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("invariance/*.py"), *package.glob("ops/attention/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
