"""Which threads are in the mode, worked out from the requests that are in force.

A thread that is inside a block follows its own last request. All others, such as autograd's threads
and a program's workers, are in the mode while any block has it on. Failing that, they follow the
last request of the process.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from pmpp.torch_private.tracers import never_compile


@dataclass(eq=False)
class Request:
    enabled: bool
    #: False for a plain call, and until a `with` block is entered.
    is_block: bool = False
    #: Whether it leaves all other threads as they are.
    is_local: bool = False
    thread: threading.Thread = field(default_factory=threading.current_thread)


#: Each makes its changes when the first thread enters the mode, and leaves their undoing on the
#: stack that it is given. That stack is closed when the last thread leaves.
INSTALLERS: list[Callable[[contextlib.ExitStack], None]] = []
#: Called after every request, with the lock held and the installers' changes still in place.
LISTENERS: list[Callable[[], None]] = []

lock = threading.RLock()
#: In the order in which they were made. Blocks on different threads may end in any order.
_requests: list[Request] = []
_installed = contextlib.ExitStack()
#: The threads that have turned the mode off while others have it on. None if none has it on.
_outside: frozenset[threading.Thread] | None = None


def is_batch_invariant_enabled() -> bool:
    """Whether `pmpp.batch_invariant` is on for the calling thread."""
    outside = _outside
    return outside is not None and not (outside and threading.current_thread() in outside)


def is_enabled_everywhere() -> bool:
    return _outside == frozenset()


def add_installer(install: Callable[[contextlib.ExitStack], None]) -> None:
    """Also runs `install` now if the mode is on, as when a library is imported in a block."""
    with lock:
        INSTALLERS.append(install)
        if _outside is not None:
            install(_installed)


def add(request: Request, replacing: Request | None = None) -> Request:
    with lock:
        _follow([*_still_needed([each for each in _requests if each is not replacing]), request])
    return request


def withdraw(request: Request) -> None:
    """Also forgets the plain calls that its thread has made since."""
    with lock:
        if request in _requests:
            at = _requests.index(request)
            later = [x for x in _requests[at + 1 :] if x.is_block or x.thread is not request.thread]
            _follow(_requests[:at] + later)


def _still_needed(requests: list[Request]) -> list[Request]:
    """Drops each plain call that the next request of its thread, a plain call too, has overruled.

    Threads that have ended count as one. A thread's newest call may yet become a block and be
    withdrawn, so that call overrules nothing until its thread makes another request.
    """
    kept: list[Request] = []
    overruled: dict[threading.Thread | None, bool] = {}
    for request in reversed(requests):
        thread = request.thread if request.thread.is_alive() else None
        if request.is_block or not overruled.get(thread):
            kept.append(request)
        overruled[thread] = not request.is_block and thread in (None, threading.current_thread())
    return kept[::-1]


def _threads_outside(requests: list[Request]) -> frozenset[threading.Thread] | None:
    last = {each.thread: each for each in requests}
    in_block = {each.thread for each in requests if each.is_block}
    shared = [each for each in requests if not each.is_local]
    if not (any(last[thread].enabled for thread in in_block) or (shared and shared[-1].enabled)):
        return None
    # Outside a block, turning the mode off lasts until any thread turns it on.
    last_on = max(at for at, each in enumerate(requests) if each.enabled)
    asking = in_block.union(each.thread for each in requests[last_on:])
    return frozenset(thread for thread in asking if not last[thread].enabled)


def _follow(requests: list[Request]) -> None:
    global _installed, _outside
    outside = _threads_outside(requests)
    if outside is not None and _outside is None:
        with contextlib.ExitStack() as undo:
            for install in INSTALLERS:
                install(undo)
            _installed = undo.pop_all()
    _requests[:], _outside = requests, outside
    for listener in LISTENERS:
        listener()
    if outside is None:
        _installed.close()


never_compile(add)
never_compile(withdraw)
