"""Loads the CUDA back end, and first builds whatever of it neither package nor cache has.

It comes either as one whole library, which `pmpp build` and the wheel make, or in parts that are
built when they are first used: the bindings, and then the kernels of each op.
"""

import contextlib
import functools
import glob
import os
import sys
import threading
from pathlib import Path

import torch
from filelock import FileLock

from pmpp import csrc, files
from pmpp.native.builder import Unavailable, compiler, targets, toolkit
from pmpp.native.builder.recipe import BINDINGS, Recipe

SOURCES = Path(csrc.__file__).parent
#: Where `setup.py` puts a library that it built ahead of time.
PREBUILT = Path(__file__).parent / "prebuilt"

_threads = threading.RLock()
#: The libraries that are loaded, and why others cannot be, by part. None is the whole library.
_loaded: dict[str | None, Path] = {}
_failures: dict[str | None, str] = {}


def load(part: str | None = None, may_build: bool = True) -> None:
    """Loads the bindings and the kernels in `csrc/kernels/<part>`, or raises `Unavailable`.

    `BINDINGS` asks for no kernels, and None for all. A failed build is not tried again in this
    process. Nothing here touches a stream or GPU memory, so it is legal inside a graph capture.
    """
    with _threads:
        if None in _loaded or part in _loaded:
            return
        recipe = _recipe()
        # The whole library has bindings of its own, so a process never mixes it with parts.
        if not _loaded and (part is None or find(recipe)):
            return _load(recipe, may_build)
        for each in recipe.parts():
            if each.part not in _loaded and (part is None or each.part in (BINDINGS, part)):
                _load(each, may_build)


@functools.cache
def _recipe() -> Recipe:
    """Read once, so that all the parts in a process come from the same sources."""
    return Recipe.read(SOURCES, targets.for_first_use())


def _load(recipe: Recipe, may_build: bool) -> None:
    if recipe.part not in _failures:
        if not (may_build or find(recipe)):
            raise Unavailable("the CUDA library is not built; `pmpp build` builds it")
        try:
            path = library(recipe)
            _open(path)
            _loaded[recipe.part] = path
            return
        except Unavailable as error:
            _failures[recipe.part] = str(error)
    raise Unavailable(_failures[recipe.part])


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
        folders = PREBUILT, cache_folder()
        others = [at / x for at in folders for x in sorted(glob.glob("pmpp-*.so", root_dir=at))]
        others = [path for path in others if path not in map(find, recipe.parts())]
        if not others:
            raise
        raise Unavailable(
            f"{error}. A build is needed because {others[0]} is for another torch, pmpp or card"
        ) from error
    return tools


def verify(whole: Path) -> None:
    """Raises unless a whole library loads. It is not tried once another one is loaded."""
    with _threads:
        if not _loaded:
            _open(whole)


def _open(path: Path) -> None:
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
    bindings = None if recipe.part in (None, BINDINGS) else library(recipe.only(BINDINGS))
    with FileLock(cache / f"{recipe.library_name()}.guard"):
        if built_meanwhile := recipe.find_in(cache):
            return built_meanwhile
        what = {None: "back end", BINDINGS: "bindings"}.get(recipe.part, f"{recipe.part} kernels")
        cards = ", ".join(f"sm_{arch}" for arch in recipe.targets)
        print(f"pmpp: building the CUDA {what} for {cards}, once, into {cache}", file=sys.stderr)
        return compiler.compile_into(cache, recipe, tools, bindings=bindings)


def _unwritable(reason: object) -> Unavailable:
    return Unavailable(
        f"cannot build into the cache folder {cache_folder()} ({reason}); "
        "set PMPP_CACHE_DIR to a folder that you can write to"
    )


def _reset_lock() -> None:
    """After a fork, the thread that held the lock no longer exists."""
    global _threads
    _threads = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
