"""The mode's warning about what it cannot cover."""

import warnings

#: What has had its warning, such as an op by its name.
WARNED: set[str] = set()


def warn_once(subject: str, text: str) -> None:
    if subject not in WARNED:
        warnings.warn(f"pmpp.batch_invariant: {text}.", RuntimeWarning, stacklevel=4)
        WARNED.add(subject)  # Only now, so that a warning that is an error is raised each time.
