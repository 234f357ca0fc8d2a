"""Compiles a recipe with `torch.utils.cpp_extension`, in a child process and a fresh folder.

The child gets the environment that `cpp_extension` needs while the caller's stays as it is. The
fresh folder means that a killed build leaves nothing, such as torch's lock file, for the next.
Finished objects are kept under a hash of what went into them, and are linked again from there.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import CompileFailed, Unavailable
from .recipe import BINDINGS, CXX_FLAGS, NVCC_FLAGS, Recipe
from .targets import HOPPER, gencode
from .toolkit import Toolkit, offer_runtime

_HOPPER_MARK = "-sm_90a"
_PROGRESS = re.compile(r"\[(\d+)/(\d+)\] ")
# A "standalone" build with -shared is a library that is neither loaded nor tied to this Python.
_CHILD = """
import json, shlex, sys
from torch.utils import cpp_extension

cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)  # torch does not quote it.
cpp_extension.load(
    "library", **json.loads(sys.argv[1]), build_directory=".", with_cuda=True,
    is_python_module=False, is_standalone=True, verbose=True,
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


def compile_into(
    folder: Path,
    recipe: Recipe,
    toolkit: Toolkit,
    objects: Path | None = None,
    bindings: Path | None = None,
) -> Path:
    """Builds the library. It appears in `folder` whole or not at all.

    Objects are kept in `objects`, by default a folder beside the library. An op's part links to
    the library `bindings`, and can be loaded only after it.
    """
    library, log = folder / recipe.library_name(), folder / recipe.log_name()
    objects = objects or folder / "objects"
    objects.mkdir(parents=True, exist_ok=True)
    compilers = (toolkit.version(), os.environ.get("CXX"), os.environ.get("CC"))
    kept = {unit: objects / recipe.object_name(unit, compilers) for unit in recipe.units()}
    missing = [unit for unit, path in kept.items() if not path.exists()]
    with tempfile.TemporaryDirectory(prefix="pmpp-build-", ignore_cleanup_errors=True) as name:
        work = Path(name)
        (work / "toolkit").symlink_to(toolkit.home)
        offer_runtime(toolkit.home, work)
        (work / "objects").symlink_to(objects)
        common, script = _architectures(recipe, toolkit)
        (work / "nvcc.sh").write_text(script)
        sources = _lay_out(recipe, missing, work)
        (work / "empty.cpp").touch()  # torch links nothing without a source to compile.
        ready = [f"objects/{path.name}" for unit, path in kept.items() if unit not in missing]
        if bindings:
            (work / "bindings.so").symlink_to(bindings)
            ready.append("bindings.so")
        # The loader matches a part to the loaded bindings by this name, and so needs no path.
        soname = [f"-Wl,-soname,{recipe.soname()}"] * (recipe.part == BINDINGS)
        arguments = {
            "sources": [*sources.values(), "empty.cpp"],
            "extra_cflags": CXX_FLAGS,
            "extra_cuda_cflags": [*NVCC_FLAGS, *recipe.extra_nvcc_flags, common],
            "extra_ldflags": ["-shared", "-L.", *soname, *ready],
        }
        status, output = _run([sys.executable, "-c", _CHILD, json.dumps(arguments)], work)
        finished = _finished_objects(work)
        for unit, source in sources.items():
            if built := finished.get(Path(source).stem):
                _publish(built, kept[unit])
        if status:
            log.write_text(output, errors="replace")
            raise CompileFailed(
                f"the build with {toolkit.nvcc} failed; its whole output is in {log}\n"
                + _first_errors(output)
            )
        _publish(work / "library", library)
    log.unlink(missing_ok=True)
    return library


def _run(command: list[str], work: Path) -> tuple[int, str]:
    """The child's exit status and output. A terminal is shown how far ninja has got."""
    lines, shown = [], False
    with subprocess.Popen(
        command,
        cwd=work,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        for line in child.stdout or ():
            lines.append(line)
            if (progress := _PROGRESS.match(line)) and sys.stderr and sys.stderr.isatty():
                text = "\rpmpp: {} of {} steps done".format(*progress.groups())
                print(text, end="", file=sys.stderr, flush=True)
                shown = True
    if shown:
        print(file=sys.stderr)
    return child.returncode, "".join(lines)


def _lay_out(recipe: Recipe, units: list[str], work: Path) -> dict[str, str]:
    """Writes the sources out. Units get unique names, since torch names objects by base name."""
    paths = {}
    for name, text in recipe.files.items():
        path = Path("csrc", name)
        if name in units:
            stem = name.removesuffix(path.suffix).replace("/", "-")
            path = path.with_stem(
                stem + _HOPPER_MARK * name.startswith(tuple(recipe.architectures))
            )
            paths[name] = path.as_posix()
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).write_text(text, encoding="utf-8")
    return paths


def _finished_objects(work: Path) -> dict[str, Path]:
    """By their sources' stems. ninja's log leaves out what a killed compiler half wrote."""
    log = work / ".ninja_log"
    words = log.read_text().split() if log.exists() else []
    return {word.partition(".")[0]: work / word for word in words if word.endswith(".o")}


def _publish(built: Path, path: Path) -> None:
    partial = path.with_suffix(f".{built.parent.name}")
    try:
        shutil.copy(built, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _architectures(recipe: Recipe, toolkit: Toolkit) -> tuple[str, str]:
    """The flag for every file, and an nvcc wrapper that adds the rest to all but Hopper's own.

    `cpp_extension` has no flags per file.
    """
    common = HOPPER if HOPPER in recipe.targets else recipe.targets[0]
    others = " ".join(gencode(arch) for arch in recipe.targets if arch != common)
    nvcc = shlex.quote(str(toolkit.nvcc))
    return gencode(common), (
        f'case "$*" in *{_HOPPER_MARK}.cu*) exec {nvcc} "$@";; esac\nexec {nvcc} {others} "$@"\n'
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
        "NINJA_STATUS": "[%f/%t] ",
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
