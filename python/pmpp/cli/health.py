"""Whether each GPU back end can run on this machine, found out without building anything."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

from pmpp import files
from pmpp.core import backends
from pmpp.native import build
from pmpp.native.builder import Unavailable, targets
from pmpp.native.builder.recipe import Recipe
from pmpp.tuning import policy


class Health(NamedTuple):
    #: Each says what is wrong and how to fix it. The back end works if there are none.
    faults: list[str]
    remarks: list[str]
    #: Whether some first call would wait for nvcc.
    needs_build: bool = False


def mistakes_in_environment() -> list[str]:
    mistakes = []
    for read in (backends.default_from_environment, policy.setting):
        try:
            read()
        except ValueError as error:
            mistakes.append(str(error).removeprefix("pmpp: "))
    return mistakes


def why_no_gpu() -> str | None:
    if torch.version.hip:
        return backends.why_no_kernels(torch.device("cuda"))
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    if torch.cuda.is_available():
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch sees no GPU, and CUDA_VISIBLE_DEVICES is {visible!r}; unset or correct it"
    return (
        "torch sees no GPU; check that nvidia-smi lists one, "
        f"with a driver for CUDA {torch.version.cuda}"
    )


def cuda() -> Health:
    faults, remarks, needs_build = _card_faults(), [], False
    try:
        recipe = Recipe.read(build.SOURCES, targets.for_first_use())
        if library := build.find(recipe):
            build.verify(library)
            remarks.append(f"built: {library}")
        elif missing := [each for each in recipe.parts() if not build.find(each)]:
            needs_build = True
            build.tools_for(recipe)
            names = ", ".join(str(each.part) for each in missing)
            remarks.append(f"not built yet: {names}; a first call or `pmpp build` does that")
            for each in (recipe, *missing):
                if os.path.exists(log := build.cache_folder() / each.log_name()):
                    faults.append(f"the last build failed; see {log}, then run `pmpp build`")
        else:
            remarks.append(f"built in parts, in {build.cache_folder()}")
    except Unavailable as error:
        faults.append(str(error))
    return Health(list(dict.fromkeys(faults)), remarks, needs_build)


def triton() -> Health:
    faults = _card_faults()
    try:
        from triton import knobs
    except ImportError as error:
        faults.append(f"Triton cannot be imported ({error}); on Linux, `pip install -U triton`")
        return Health(faults, [])
    # Triton compiles a Python module in C for its launches.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        tried = " or ".join(map(repr, compilers))
        faults.append(f"Triton needs a C compiler and finds no {tried}; install one, or set CC")
    if not os.path.exists(
        header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    ):
        faults.append(f"Triton needs {header}; install Python's headers (python3-dev)")
    if reason := files.why_unwritable(cache := Path(knobs.cache.dir).absolute()):
        faults.append(f"Triton cannot write to its cache {cache} ({reason}); set TRITON_CACHE_DIR")
    remark = "TRITON_INTERPRET is set, so kernels are interpreted on the CPU, slowly"
    return Health(faults, [remark] if knobs.runtime.interpret else [])


def _card_faults() -> list[str]:
    if reason := why_no_gpu():
        return [reason]
    try:
        targets.visible()
    except Unavailable as error:
        return [str(error)]
    return []
