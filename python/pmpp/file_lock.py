"""A lock between processes, for those that share a file in the cache folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """A lock that the system drops when its holder dies, and that no child inherits.

    It belongs to the whole process, so threads need one of their own.
    """
    with path.open("a") as file:
        # On a file system without locks, work is repeated: wasteful, but safe.
        with contextlib.suppress(OSError):
            os.lockf(file.fileno(), os.F_LOCK, 0)
        yield
