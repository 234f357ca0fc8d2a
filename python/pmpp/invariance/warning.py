"""The mode's warning about what it cannot cover."""

import warnings

from pmpp.torch_private.checkpoints import is_in_backward

#: What has had its warning, such as an op by its name.
WARNED: set[str] = set()


def warn_once(subject: str, text: str, stacklevel: int = 4) -> None:
    if subject not in WARNED:
        warnings.warn(f"pmpp.batch_invariant: {text}.", RuntimeWarning, stacklevel=stacklevel)
        WARNED.add(subject)  # Only now, so that a warning that is an error is raised each time.


def warn_of_op(name: str, problem: str) -> None:
    if not is_in_backward():  # The promise is about outputs.
        warn_once(name, f"aten::{name} {problem}. Its bits may depend on the batch", stacklevel=5)
