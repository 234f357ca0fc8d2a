"""The invariance mode, for code of `transformers` that Dynamo may trace."""

from pmpp.invariance import state, warning
from pmpp.torch_private.tracers import constant_when_compiled


@constant_when_compiled
def is_in_mode() -> bool:
    """Whether the calling thread is in the mode. Every compiled graph is already guarded on it."""
    return state.is_batch_invariant_enabled()


@constant_when_compiled  # Dynamo cannot trace a warning, but calls this as it traces.
def warn_once(problem: str) -> None:
    warning.warn_once(problem, f"{problem}. Results may depend on the batch")
