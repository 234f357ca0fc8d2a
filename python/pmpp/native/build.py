"""Loads the CUDA back end's library, and builds it first if neither package nor cache has it."""

import contextlib
import glob
import os
import sys
import threading
from pathlib import Path

import torch

from pmpp import csrc, files
from pmpp.file_lock import file_lock
from pmpp.native.builder import Unavailable, compiler, targets, toolkit
from pmpp.native.builder.recipe import Recipe

__all__ = ["Unavailable", "cache_folder", "find", "library", "load", "open_library", "tools_for"]

SOURCES = Path(csrc.__file__).parent
#: Where `setup.py` puts a library that it built ahead of time.
PREBUILT = Path(__file__).parent / "prebuilt"

_threads = threading.RLock()
_loaded = False
_failure: str | None = None


def load() -> None:
    """Makes the library's kernels available to the dispatcher, or raises `Unavailable`.

    The outcome is remembered, so a failed build is not tried again in this process. Nothing here
    touches a stream or GPU memory, which makes it legal inside a CUDA graph capture.
    """
    global _loaded, _failure
    with _threads:
        if not _loaded and _failure is None:
            try:
                open_library(library(Recipe.read(SOURCES, targets.for_first_use())))
                _loaded = True
            except Unavailable as error:
                _failure = str(error)
        if _failure is not None:
            raise Unavailable(_failure)


def library(recipe: Recipe) -> Path:
    """The library for `recipe`. Of processes that ask at once, one builds and the rest wait."""
    try:
        return find(recipe) or _build(recipe, cache_folder())
    except OSError as error:
        raise _unwritable(error) from error


def find(recipe: Recipe) -> Path | None:
    """The library for `recipe`, if the package or the cache has it."""
    with contextlib.suppress(OSError):  # A cache that cannot be searched holds nothing.
        return recipe.find_in(PREBUILT) or recipe.find_in(cache_folder())
    return None


def tools_for(recipe: Recipe) -> toolkit.Toolkit:
    """The toolkit that would build `recipe`. Raises what stands in the way, and builds nothing."""
    if sys.platform != "linux":
        raise Unavailable(f"the CUDA back end builds only on Linux, and this is {sys.platform}")
    try:
        tools = toolkit.find()
        compiler.check_tools(recipe, tools)
        if reason := files.why_unwritable(cache_folder()):
            raise _unwritable(reason)
    except Unavailable as error:
        # Whoever built ahead of time will wonder why a build is needed at all.
        others = [path for at in (PREBUILT, cache_folder()) for path in _libraries_in(at)]
        if not others:
            raise
        raise Unavailable(
            f"{error}. A build is needed because {others[0]} is for another torch, pmpp or card"
        ) from error
    return tools


def open_library(path: Path) -> None:
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise Unavailable(
            f"{path} does not load ({error.__cause__ or error}); delete it to have it rebuilt"
        ) from error


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("PMPP_CACHE_DIR") or os.path.join(base, "pmpp")
    return Path(os.path.expanduser(folder)).absolute()


def _build(recipe: Recipe, cache: Path) -> Path:
    tools = tools_for(recipe)
    cache.mkdir(parents=True, exist_ok=True)
    with _threads, file_lock(cache / f"{recipe.library_name()}.guard"):
        if built_meanwhile := recipe.find_in(cache):
            return built_meanwhile
        cards = ", ".join(f"sm_{arch}" for arch in recipe.targets)
        print(f"pmpp: building the CUDA back end for {cards}, once, into {cache}", file=sys.stderr)
        return compiler.compile_into(cache, recipe, tools)


def _libraries_in(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(glob.glob("pmpp-*.so", root_dir=folder))]


def _unwritable(reason: object) -> Unavailable:
    return Unavailable(
        f"cannot build into the cache folder {cache_folder()} ({reason}); "
        "set PMPP_CACHE_DIR to a folder that you can write to"
    )


def _forget_other_threads() -> None:
    global _threads
    _threads = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
