"""Keeps one thread's calls on torch's own kernels while the invariance mode is on."""

import threading
from collections.abc import Callable


class _Thread(threading.local):
    is_unrouted = False


_thread = _Thread()

#: Each is called with the flag's new value. `csrc/bindings` updates its own copy that way.
mirrors: list[Callable[[bool], None]] = []


def is_unrouted() -> bool:
    return _thread.is_unrouted


class unrouted:
    """Inside, on this thread, torch's ops run on torch's kernels and give no warning."""

    def __enter__(self) -> None:
        self._before, self._mirrors = _thread.is_unrouted, tuple(mirrors)
        self._set(True)

    def __exit__(self, *exception: object) -> None:
        self._set(self._before)

    def _set(self, value: bool) -> None:
        _thread.is_unrouted = value
        for mirror in self._mirrors:
            mirror(value)
