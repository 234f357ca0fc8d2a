"""Changes another library for as long as the invariance mode is installed."""

import contextlib
import functools
from collections.abc import Callable

from pmpp.invariance import state
from pmpp.registration.after_import import after_import
from pmpp.torch_private.tracers import constant_when_compiled

Installer = Callable[[contextlib.ExitStack], None]


@constant_when_compiled
def is_in_mode() -> bool:
    """Whether the calling thread is in the mode. Every compiled graph is already guarded on it."""
    return state.is_batch_invariant_enabled()


def once_imported(module: str) -> Callable[[Installer], Installer]:
    """Delays an installer until the program imports `module`, if it ever does."""

    def decorate(installer: Installer) -> Installer:
        installed: list[contextlib.ExitStack] = []
        is_imported = False

        def on_import() -> None:
            nonlocal is_imported
            is_imported = True
            for undo in installed:
                installer(undo)

        await_import = functools.cache(lambda: after_import(module, on_import))

        def install(undo: contextlib.ExitStack) -> None:
            installed.append(undo)
            undo.callback(installed.clear)
            if is_imported:
                installer(undo)
            else:
                await_import()

        return install

    return decorate
