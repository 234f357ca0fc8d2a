"""Build the whole CUDA back end into the cache, so that no later call waits. Needs no GPU."""

import argparse
import contextlib
import warnings
from dataclasses import replace

from pmpp.cli.errors import CommandError, CommandFailed
from pmpp.native import build
from pmpp.native.builder import CompileFailed, Unavailable, targets
from pmpp.native.builder.recipe import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It builds for TORCH_CUDA_ARCH_LIST, else the visible cards, else 8.0, 8.9, 9.0, 10.0 "
        "and 12.0, and prints the library's path. PMPP_CACHE_DIR moves the cache."
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        recipe = Recipe.read(build.SOURCES, targets.ahead_of_time())
        library = build.library(recipe)
        build.verify(library)
    except CompileFailed as error:
        raise CommandFailed(str(error)) from error
    except Unavailable as error:
        raise CommandError(str(error)) from error
    print(library)
    with contextlib.suppress(Unavailable):  # No build would suit this machine's cards.
        if not build.find(replace(recipe, targets=targets.visible())):
            warnings.warn(
                "TORCH_CUDA_ARCH_LIST leaves out a card of this machine, so a first call here "
                "would build again",
                stacklevel=1,
            )
    return 0
