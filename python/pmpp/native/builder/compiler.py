"""Compiles a recipe with `torch.utils.cpp_extension`, in a child process and a fresh folder.

The child gets the environment that `cpp_extension` needs while the caller's stays as it is. The
fresh folder means that a killed build leaves nothing, such as torch's lock file, for the next.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import CompileFailed, Unavailable
from .recipe import CXX_FLAGS, HOPPER_FOLDER, NVCC_FLAGS, Recipe
from .targets import HOPPER, gencode
from .toolkit import Toolkit

# A "standalone" build with -shared is a library that is neither loaded nor tied to this Python.
_CHILD = """
import json, shlex, sys
from torch.utils import cpp_extension

cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)  # Reaches a shell as is.
cpp_extension.load(
    "library", **json.loads(sys.argv[1]), extra_ldflags=["-shared"], build_directory=".",
    with_cuda=True, is_python_module=False, is_standalone=True,
)
"""


def check_tools(recipe: Recipe, toolkit: Toolkit) -> None:
    """Names a missing tool at once, where the build would fail late and say less."""
    toolkit.require(recipe.targets)
    path = _environment()["PATH"]
    # Either may be a command line, such as "ccache g++".
    commands = {"CXX": os.environ.get("CXX", "c++"), "CC": os.environ.get("CC") or None}
    for variable, command in commands.items():
        if command is not None and not shutil.which((command.split() or [""])[0], path=path):
            raise Unavailable(
                f"the compiler {command!r} is not found; install g++, or correct {variable}"
            )
    if not shutil.which("ninja", path=path):
        raise Unavailable("ninja is not found; run `pip install ninja`")


def compile_into(folder: Path, recipe: Recipe, toolkit: Toolkit) -> Path:
    """Builds the library. It appears in `folder` whole or not at all."""
    library, log = folder / recipe.library_name(), folder / recipe.log_name()
    with tempfile.TemporaryDirectory(prefix="pmpp-build-", ignore_cleanup_errors=True) as name:
        work = Path(name)
        (work / "toolkit").symlink_to(toolkit.home)
        common, script = _architectures(recipe, toolkit)
        (work / "nvcc.sh").write_text(script)
        arguments = {
            "sources": _lay_out(recipe, work),
            "extra_cflags": CXX_FLAGS,
            "extra_cuda_cflags": [*NVCC_FLAGS, common],
        }
        done = subprocess.run(
            [sys.executable, "-c", _CHILD, json.dumps(arguments)],
            cwd=work,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            log.write_text(done.stdout, errors="replace")
            raise CompileFailed(
                f"the build with {toolkit.nvcc} failed; its whole output is in {log}\n"
                + _first_errors(done.stdout)
            )
        partial = library.with_suffix(f".{work.name}")
        try:
            shutil.copy(work / "library", partial)
            partial.replace(library)
        finally:
            partial.unlink(missing_ok=True)
    log.unlink(missing_ok=True)
    return library


def _lay_out(recipe: Recipe, work: Path) -> list[str]:
    """Writes the sources out. Units get unique names, since torch names objects by base name."""
    renamed = {
        name: Path(name).with_name(name.replace("/", "-")).as_posix() for name in recipe.units()
    }
    for name, text in recipe.files.items():
        path = work / "csrc" / renamed.get(name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return [f"csrc/{name}" for name in renamed.values()]


def _architectures(recipe: Recipe, toolkit: Toolkit) -> tuple[str, str]:
    """The flag for every file, and an nvcc wrapper that adds the rest outside the Hopper folder.

    `cpp_extension` has no flags per file.
    """
    common = HOPPER if HOPPER in recipe.targets else recipe.targets[0]
    others = " ".join(gencode(arch) for arch in recipe.targets if arch != common)
    nvcc = shlex.quote(str(toolkit.nvcc))
    return gencode(common), (
        f'case "$*" in */csrc/{HOPPER_FOLDER}*) exec {nvcc} "$@";; esac\n'
        f'exec {nvcc} {others} "$@"\n'
    )


def _environment() -> dict[str, str]:
    return {
        **os.environ,
        # Relative to the build folder, because torch does not quote them for the shell.
        "CUDA_HOME": "toolkit",
        "PYTORCH_NVCC": "sh nvcc.sh",
        "PATH": os.pathsep.join([*_ninja_folder(), os.environ.get("PATH", os.defpath)]),
        # The same torch as the caller's, however that was found.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1",
    }


def _ninja_folder() -> list[str]:
    """Where pip put ninja, which is not on PATH unless the environment was activated."""
    try:
        import ninja
    except ImportError:
        return []
    return [ninja.BIN_DIR] if ninja.BIN_DIR else []


def _first_errors(output: str) -> str:
    lines = output.strip().splitlines()
    marks = ("error:", "error :", "fatal", "not found", "cannot find")
    errors = [line for line in lines if any(mark in line for mark in marks)]
    return "\n".join(errors[:5] or lines[-5:])
