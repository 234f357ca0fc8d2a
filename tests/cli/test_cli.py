"""What all commands share, and `info` and `build` on pretend machines."""

import os
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from support.toolchain import (
    STAND_IN,
    environment,
    fake_nvcc,
    pretend_cards,
    without_root,
    write_files,
)

from pmpp import cli
from pmpp.cli import health
from pmpp.core.card import H100
from pmpp.native import build
from pmpp.native.builder import CompileFailed, compiler
from pmpp.native.builder.recipe import Recipe

NVCC_13 = "echo release 13.0, compute_80 compute_89 compute_90 compute_100 compute_120"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = cli.main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return code, " ".join(printed.out.split()), printed.err

    return run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An H100, a toolkit and an empty cache. Building makes an empty file; gives those built."""
    builds = []

    def compile_into(folder, recipe, tools, bindings):
        builds.append(write_files(folder, {recipe.library_name(): ""}) / recipe.library_name())
        return builds[-1]

    card = SimpleNamespace(name="Pretend card", major=9, minor=0, total_memory=80 << 30)
    pretend_cards(monkeypatch, [90], "")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(cli.info, "card_of", lambda device: H100)
    monkeypatch.setattr(cli.info.backends, "card_of", lambda device: H100)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    monkeypatch.setattr(compiler, "compile_into", compile_into)
    monkeypatch.setattr(build, "_loaded", {})
    monkeypatch.setattr(build, "SOURCES", write_files(tmp_path / "sources", STAND_IN))
    monkeypatch.setenv("PMPP_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "a toolkit", NVCC_13).parent.parent))
    return builds


def pmpp_process(*arguments, prefix=(), stdout=subprocess.PIPE, **variables):
    command = [*prefix, sys.executable, "-m", "pmpp", *arguments]
    pipes = {"stdout": stdout, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment(**variables), text=True, **pipes)


@pytest.mark.parametrize("command", [[], *([name] for name in cli.COMMANDS)], ids=str)
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: pmpp", *command]))


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"pmpp {version('pmpp')}\n"


@pytest.mark.parametrize(
    "line",
    [
        "",
        "nope",
        "grayscale in.png",
        "grayscale in.png -o out.png --standard mine",
        "bench --no-comp",
        *(f"bench matmul --shape 8 8 {k}" for k in ("", "0", "-8", "1.5", "x", "²", 2**31)),
    ],
)
def test_bad_usage(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert "error: " in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["PMPP_BACKEND", "PMPP_AUTOTUNE"])
def test_bad_variable_stops_every_command_but_info(run, monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    code, _, errors = run("bench", "--list")
    assert code == 2 and errors.startswith(f"pmpp bench: {variable} is 'fast'")
    code, printed, _ = run("info")
    assert code == 0 and f"{variable} is 'fast'" in printed


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory.\nMore"), 1, "CUDA out of memory."),
        (MemoryError(), 1, "out of memory"),
        (PermissionError(13, "Denied", "a file"), 1, "[Errno 13] Denied: 'a file'"),
    ],
)
def test_fault_of_the_machine_gets_one_line(run, monkeypatch, error, code, message):
    def fail(arguments):
        raise error

    monkeypatch.setattr(cli.info, "run", fail)
    assert run("info") == (code, "", f"pmpp info: {message}\n")


@pytest.mark.slow
def test_closed_pipe_is_quiet():
    with pmpp_process("bench", "--list") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_is_named():
    with open("/dev/full", "w") as full, pmpp_process("bench", "--list", stdout=full) as process:
        errors = process.stderr.read()
    assert (process.returncode, errors) == (1, "pmpp bench: [Errno 28] No space left on device\n")


def test_info_then_build_then_info(run, machine, tmp_path):
    code, printed, _ = run("info")
    assert "GPU 0: Pretend card, sm_90, 80 GiB" in printed
    assert f"nvcc {tmp_path}/a toolkit/bin/nvcc" in printed
    assert 'backend="cuda" works - not built yet' in printed
    assert 'backend="auto" cuda on a GPU; torch on the CPU' in printed
    assert (code, machine, (tmp_path / "a cache").exists()) == (0, [], False)

    for _ in range(2):
        assert run("build")[:2] == (0, str(*machine))
    assert f'backend="cuda" works - built: {machine[0]}' in run("info")[1]


@pytest.mark.parametrize(
    ("cards", "listed", "ending", "warned"),
    [([], "", "80_89_90_100_120", False), ([], "9.0", "90", False), ([90], "8.0", "80", True)],
)
def test_build_targets(run, machine, monkeypatch, cards, listed, ending, warned):
    pretend_cards(monkeypatch, cards, listed)
    code, printed, errors = run("build")
    assert code == 0 and printed.endswith(f"-sm{ending}.so")
    assert ("leaves out a card" in errors) == warned


def old_library(patch, folder):
    write_files(folder / "a cache", {"pmpp-torch2.10.0-0123-sm90.so": ""})
    patch.setenv("CUDA_HOME", str(folder))


BUILD_FAULTS = {
    "bin/nvcc does not exist": lambda patch, folder: patch.setenv("CUDA_HOME", str(folder)),
    "nvcc is CUDA 12.4": lambda _, folder: fake_nvcc(folder / "a toolkit", "echo release 12.4,"),
    "cannot compile for sm_90": lambda _, folder: fake_nvcc(
        folder / "a toolkit", "echo release 13.0, compute_80"
    ),
    "compiler 'g++-99' is not found": lambda patch, _: patch.setenv("CXX", "g++-99"),
    "built without CUDA": lambda patch, _: patch.setattr(torch.version, "cuda", None),
    "need sm_80 (Ampere) or newer": lambda patch, _: pretend_cards(patch, [75], ""),
    "holds 'h100'": lambda patch, _: pretend_cards(patch, [], "h100"),
    "(Not a directory); set PMPP_CACHE_DIR": lambda _, folder: (folder / "a cache").touch(),
    "pmpp-torch2.10.0-0123-sm90.so is for another torch": old_library,
}


@pytest.mark.parametrize("cause", BUILD_FAULTS)
def test_info_and_build_name_the_cause(run, machine, monkeypatch, tmp_path, cause):
    BUILD_FAULTS[cause](monkeypatch, tmp_path)
    code, printed, _ = run("info")
    assert code == 0 and 'backend="cuda" does not work' in printed and cause in printed
    code, _, errors = run("build")
    assert (code, machine) == (2, []) and cause in errors


def test_failed_build(run, machine, monkeypatch):
    def compile_into(folder, recipe, tools, bindings):
        (folder / recipe.log_name()).touch()
        raise CompileFailed("it broke")

    monkeypatch.setattr(compiler, "compile_into", compile_into)
    code, _, errors = run("build")
    assert code == 1 and errors.endswith("pmpp build: it broke\n")
    assert "the last build failed; see " in run("info")[1]


def test_info_names_the_parts_that_are_still_to_build(run, machine):
    bindings, kernels = Recipe.read(build.SOURCES, (90,)).parts()
    build.library(bindings)
    assert "not built yet: hopper;" in run("info")[1]
    build.library(kernels)
    assert 'backend="cuda" works - built in parts' in run("info")[1]


def test_damaged_library(run, machine, monkeypatch):
    run("build")
    monkeypatch.delattr(torch.ops, "load_library")  # Back to the real one, which is the class's.
    assert f"{machine[0]} does not load" in run("info")[1]
    assert f"{machine[0]} does not load" in run("build")[2]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CUDA_HOME": "/nowhere"}, 'backend="auto" triton on a GPU'),
        ({"PMPP_BACKEND": "triton"}, "triton on a GPU, as PMPP_BACKEND says; torch on the CPU"),
        ({"PMPP_BACKEND": "cuda", "CXX": "none"}, "as PMPP_BACKEND says, which does not work"),
        ({"CC": "none"}, "finds no 'none'; install one, or set CC"),
        ({"CC": "none"}, 'does not work on a GPU, so pass backend="torch"'),
        ({"TRITON_CACHE_DIR": f"{__file__}/cache"}, "(Not a directory); set TRITON_CACHE_DIR"),
    ],
)
def test_info_says(run, machine, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert words in run("info")[1]


def test_info_with_no_triton_and_a_hidden_gpu(run, machine, monkeypatch):
    pretend_cards(monkeypatch, [], "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setitem(sys.modules, "triton", None)
    code, printed, _ = run("info")
    assert code == 0 and 'backend="auto" torch, on the CPU' in printed
    assert "CUDA_VISIBLE_DEVICES is '7'" in printed and "Triton cannot be imported" in printed


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_read_only_cache(tmp_path):
    fake_nvcc(tmp_path, f"echo release {torch.version.cuda},")
    (tmp_path / "cache").mkdir(0o555)
    variables = {"CUDA_HOME": tmp_path, "PMPP_CACHE_DIR": tmp_path / "cache"}
    for command, code in {"info": 0, "build": 2}.items():
        process = pmpp_process(command, prefix=without_root(), **variables)
        assert "cache (Permission denied); set PMPP_CACHE_DIR" in "".join(process.communicate())
        assert process.returncode == code


@pytest.mark.gpu
def test_this_machine_is_healthy(run):
    assert (health.cuda().faults, health.triton().faults) == ([], [])
    assert torch.cuda.get_device_name() in run("info")[1]
