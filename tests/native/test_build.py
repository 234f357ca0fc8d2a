"""Building, caching and loading the CUDA back end. Nothing here needs a GPU."""

import contextlib
import ctypes
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.toolchain import (
    STAND_IN,
    environment,
    fake_nvcc,
    pretend_cards,
    require_toolkit,
    without_root,
    write_files,
)
from support.triton_compile import CARDS
from trust import calls, drawn
from trust.cases import OPS

from pmpp.catalog import ALL
from pmpp.core.errors import Unsupported
from pmpp.csrc.variants import VARIANTS
from pmpp.native import build
from pmpp.native.builder import Unavailable, compiler, targets, toolkit
from pmpp.native.builder.recipe import BINDINGS, Recipe

LOAD_STAND_IN = """
import ctypes, pathlib, sys, torch
from pmpp.native import build
build.SOURCES = pathlib.Path(sys.argv[1])
build.load("hopper")
assert ctypes.CDLL(build._loaded["hopper"]).ask_the_bindings() == 21
print(torch.ops.stand_in.answer())
"""


@pytest.fixture
def sources(tmp_path):
    return write_files(tmp_path / "source folder", STAND_IN)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PMPP_CACHE_DIR", str(tmp_path / "cache folder"))
    return tmp_path / "cache folder"


@pytest.fixture
def cuda_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize(
    ("cards", "listed", "first_use", "ahead_of_time"),
    [
        ([], "", (80, 89, 90, 100, 120), (80, 89, 90, 100, 120)),
        ([], "9.0", (90,), (90,)),
        ([], "7.5 8.0;9.0a;12.0+PTX", (80, 90, 120), (80, 90, 120)),
        ([], "Ampere;Hopper", (80, 86, 90), (80, 86, 90)),
        ([], "Pascal Turing;Ampere+Tegra", (87,), (87,)),
        ([], "Blackwell+Tegra;Blackwell", (100, 110, 120), (100, 110, 120)),
        ([90, 90], "", (90,), (90,)),
        ([90], "native", (90,), (90,)),
        ([89, 75], "8.0;9.0", (89,), (80, 90)),
    ],
)
def test_targets(monkeypatch, cuda_torch, cards, listed, first_use, ahead_of_time):
    pretend_cards(monkeypatch, cards, listed)
    assert (targets.for_first_use(), targets.ahead_of_time()) == (first_use, ahead_of_time)


@pytest.mark.parametrize("listed", ["", "9.0"])
def test_without_a_gpu_hopper_code_is_built_for_sm_90a(monkeypatch, cuda_torch, listed):
    pretend_cards(monkeypatch, [], listed)
    for archs in targets.for_first_use(), targets.ahead_of_time():
        assert "-gencode=arch=compute_90a,code=sm_90a" in map(targets.gencode, archs)


def test_default_targets_suit_an_older_cuda(monkeypatch):
    pretend_cards(monkeypatch, [], "")
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert targets.ahead_of_time() == (80, 89, 90)


@pytest.mark.parametrize(
    ("cards", "listed", "message"),
    [([75], "", "this machine is sm_75"), ([], "7.0", "LIST is sm_70"), ([], "h100", "'h100'")],
)
def test_unusable_targets(monkeypatch, cards, listed, message):
    pretend_cards(monkeypatch, cards, listed)
    with pytest.raises(Unavailable, match=message):
        targets.for_first_use()


@pytest.mark.parametrize(("archs", "has_hopper"), [((80, 100), False), ((80, 90), True)])
def test_hopper_sources_need_a_hopper_target(sources, archs, has_hopper):
    hopper = ["kernels/hopper/answer.cu"] * has_hopper
    expected = ["kernels/answer.cu", *hopper, "bindings.cpp"]
    assert Recipe.read(sources, archs).units() == expected


@pytest.mark.parametrize(
    ("built", "needed", "serves"),
    [
        ((80, 90), (90,), True),
        ((80,), (86, 89), True),
        ((89,), (80,), False),
        ((80,), (87,), False),
        ((87,), (89,), False),
        ((100,), (101,), False),
        ((101,), (110,), True),
        ((80, 100), (90,), False),
        ((100,), (120,), False),
    ],
)
def test_which_cards_a_library_serves(sources, tmp_path, cuda_torch, built, needed, serves):
    (tmp_path / Recipe.read(sources, built).library_name()).touch()
    assert (Recipe.read(sources, needed).find_in(tmp_path) is not None) == serves


@pytest.mark.parametrize("cuda", ["13.0", "13.2"])
def test_code_runs_on_the_cards_that_torchs_table_gives(monkeypatch, cuda):
    if not hasattr(torch.cuda, "DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION"):
        pytest.skip("this torch has no such table")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    archs = [arch for arch in torch.cuda.DEVICE_REQUIREMENT if arch >= targets.OLDEST]
    for built, card in itertools.product(archs, archs):
        assert targets.covers([built], [card]) == (card in torch.cuda._device_requirement(built))


def test_key_ignores_the_install_path(sources, tmp_path):
    moved = shutil.copytree(sources, tmp_path / "elsewhere")
    assert Recipe.read(moved, (90,)).library_name() == Recipe.read(sources, (90,)).library_name()


@pytest.mark.parametrize("change", ["torch", "cuda", "flags", "header"])
def test_stale_library_is_not_used(sources, tmp_path, monkeypatch, change):
    (tmp_path / Recipe.read(sources, (90,)).library_name()).touch()
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "3.0.0")
    elif change == "cuda":
        monkeypatch.setattr(torch.version, "cuda", "99.0")
    elif change == "flags":
        monkeypatch.setenv("PMPP_NVCC_FLAGS", "-lineinfo")
    else:
        (sources / "kernels/half.h").write_text("constexpr int kHalf = 22;")
    assert Recipe.read(sources, (90,)).find_in(tmp_path) is None


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "does not exist"), ("exit 1", "does not run"), ("echo release 11.8,", "is CUDA 11.8")],
)
def test_unusable_nvcc_is_named(tmp_path, monkeypatch, cuda_torch, script, message):
    if script:
        fake_nvcc(tmp_path, script)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(Unavailable, match=f"bin/nvcc {message}.*CUDA 13 toolkit.*CUDA_HOME"):
        toolkit.find()


def test_nvidias_wheel_comes_before_the_system_toolkit(tmp_path, monkeypatch, cuda_torch):
    wheel, other = (fake_nvcc(tmp_path / at, "echo release 13.0,") for at in ("nvidia/cu13", "old"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(other.parent), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert toolkit.find().nvcc == wheel
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    assert toolkit.find().nvcc == other


@pytest.mark.parametrize(
    ("cuda", "fix"),
    [
        ("13.0", 'unset CUDA_HOME and run `pip install "cuda-toolkit[nvcc,cccl,crt,nvvm]==13.0.*"'),
        ("12.8", "install the CUDA 12 toolkit"),
    ],
)
def test_the_first_fix_offered_is_the_wheel_where_there_is_one(tmp_path, monkeypatch, cuda, fix):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(Unavailable, match=re.escape(f"); {fix}")):
        toolkit.find()


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown_only_on_a_terminal(tmp_path, monkeypatch, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    command = ["printf", "[1/2] nvcc\\na warning\\n[2/2] c++\\n"]
    assert compiler._run(command, tmp_path) == (0, "[1/2] nvcc\na warning\n[2/2] c++\n")
    progress = "\rpmpp: 1 of 2 steps done\rpmpp: 2 of 2 steps done\n"
    assert capsys.readouterr().err == progress * terminal


def test_torch_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(Unavailable, match="built without CUDA"):
        toolkit.find()


def test_unwritable_cache_is_named(sources, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike permissions, this also stops root.
    monkeypatch.setenv("PMPP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(toolkit, "find", lambda: toolkit.Toolkit(tmp_path, tmp_path))
    with pytest.raises(Unavailable, match=r"file/cache .*PMPP_CACHE_DIR"):
        build.library(Recipe.read(sources, (90,)))


def test_filled_cache_needs_no_nvcc_and_no_writes(sources, cache, monkeypatch):
    recipe = Recipe.read(sources, (90,))
    library = write_files(cache, {recipe.library_name(): ""}) / recipe.library_name()
    monkeypatch.setenv("CUDA_HOME", str(cache / "missing"))
    assert build.library(recipe) == library
    assert list(cache.iterdir()) == [library]


@pytest.fixture
def fresh_process(monkeypatch, cache, cuda_torch):
    """Nothing is loaded, and the card is an H100."""
    pretend_cards(monkeypatch, [90], "")
    monkeypatch.setattr(build, "_loaded", {})
    monkeypatch.setattr(build, "_failures", {})
    monkeypatch.setattr(build, "_recipe", build._recipe.__wrapped__)


@pytest.fixture
def builds(fresh_process, monkeypatch):
    """The recipes that get built, each into an empty file. That of "routing" fails."""
    recipes = []

    def compile_into(folder, recipe, tools, bindings):
        recipes.append(recipe)
        assert bindings == (None if recipe.part in (None, BINDINGS) else build._loaded[BINDINGS])
        if recipe.part == "routing":
            raise Unavailable("it broke")
        return write_files(folder, {recipe.library_name(): ""}) / recipe.library_name()

    monkeypatch.setattr(build, "tools_for", lambda recipe: None)
    monkeypatch.setattr(compiler, "compile_into", compile_into)
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    return recipes


def test_a_first_call_builds_the_bindings_and_its_own_kernels(builds):
    for part in "vadd", "grayscale", "vadd":
        build.load(part)
    assert [each.part for each in builds] == [BINDINGS, "vadd", "grayscale"]
    assert all(unit.startswith("kernels/vadd/") for unit in builds[1].units())
    assert "kernels/step.cpp" in builds[0].units()


def test_the_parts_have_each_unit_of_the_whole_library_once():
    whole = Recipe.read(build.SOURCES, (80, 90))
    assert sorted(unit for part in whole.parts() for unit in part.units()) == sorted(whole.units())
    assert {op.kernels for op in ALL if op.cuda} == set(whole.kernel_folders)


@pytest.mark.parametrize("op", [op.name for op in ALL if op.cuda])
def test_an_op_plans_only_the_kernels_that_are_built_for_it(op):
    kernels = set()
    for case, arch in itertools.product(drawn.drawn(op, "cuda", 20), (80, 90)):
        with contextlib.suppress(Unsupported):
            kernels |= {
                step.kernel for step in calls.cuda_plan(replace(case, card=CARDS[arch])).steps
            }
    assert {VARIANTS[name].header.split("/")[0] for name in kernels} == {OPS[op].kernels}


def test_a_failed_part_is_not_built_again_and_spoils_no_other(builds):
    for _ in range(2):
        with pytest.raises(Unavailable, match="it broke"):
            build.load("routing")
    build.load("vadd")
    assert [each.part for each in builds] == [BINDINGS, "routing", "vadd"]


def test_an_op_with_no_kernels_for_the_card_builds_none(builds, monkeypatch):
    pretend_cards(monkeypatch, [80], "")
    build.load("attention")
    assert [each.part for each in builds] == [BINDINGS]


def test_the_whole_library_serves_every_op(builds):
    whole = build.library(Recipe.read(build.SOURCES, (80, 90)))
    build.load(BINDINGS, may_build=False)
    build.load("gemm")
    assert len(builds) == 1 and build._loaded == {None: whole}


def test_a_process_with_parts_never_loads_the_whole_library(builds):
    build.load("vadd")
    build.library(Recipe.read(build.SOURCES, (90,)))
    build.load("gemm")
    assert list(build._loaded) == [BINDINGS, "vadd", "gemm"]


def test_a_load_that_may_not_build_does_not_stop_a_later_build(builds):
    with pytest.raises(Unavailable, match="not built"):
        build.load(BINDINGS, may_build=False)
    assert builds == []
    build.load(BINDINGS)
    assert len(builds) == 1


def test_damaged_library_is_named_and_remembered(sources, cache, fresh_process, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", sources)
    name = Recipe.read(sources, targets.for_first_use()).library_name()
    write_files(cache, {name: "not a library"})
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"does not load.*delete it"):
            build.load()
        (cache / name).unlink(missing_ok=True)


def test_eight_threads_build_once(sources, cache, monkeypatch):
    recipe, builds, start = Recipe.read(sources, (90,)), [], threading.Barrier(8)

    def compile_into(folder, recipe, tools, bindings):
        builds.append(recipe)
        return write_files(folder, {recipe.library_name(): ""}) / recipe.library_name()

    def ask(_):
        start.wait()
        return build.library(recipe)

    monkeypatch.setattr(build, "tools_for", lambda recipe: None)
    monkeypatch.setattr(compiler, "compile_into", compile_into)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(8))) == {cache / recipe.library_name()}
    assert builds == [recipe]


@pytest.mark.slow
def test_killed_build_then_eight_processes_at_once(sources, cache, tmp_path):
    """Also has spaces in every path, and an nvcc that only wraps the real one."""
    script = f"""
        case "$HANG:$*" in yes:*" -c "*)
            touch "{tmp_path}/compiling"
            until [ -e "{tmp_path}/over" ]; do sleep 0.1; done
            exit 1
        esac
        exec "{require_toolkit().nvcc}" "$@"
    """
    wrapper = fake_nvcc(tmp_path / "not a toolkit", script)
    (tmp_path / "temporary files").mkdir()
    variables = environment(CUDA_HOME=wrapper.parents[1], TMPDIR=tmp_path / "temporary files")

    def start(*prefix, **more):
        command = [*prefix, sys.executable, "-c", LOAD_STAND_IN, sources]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
        return subprocess.Popen(command, env=variables | more, text=True, **options)

    # Killed in mid-compile and alone, so that its compilers live on beside the next build.
    with start(HANG="yes") as victim:
        while not (tmp_path / "compiling").exists():
            assert victim.poll() is None, victim.stderr.read()
            time.sleep(0.1)
        victim.kill()
    try:
        outputs = [process.communicate(timeout=500) for process in [start() for _ in range(8)]]
    finally:
        (tmp_path / "over").touch()
    assert [out for out, _ in outputs] == ["42\n"] * 8, outputs
    assert sum(errors.count("pmpp: building") for _, errors in outputs) == 2  # One for each part.

    # As in a container image: the filled cache is read-only.
    for path in cache, *cache.iterdir():
        path.chmod(0o555)
    assert start(*without_root()).communicate()[0] == "42\n"


def test_an_edit_changes_only_the_objects_that_include_it():
    before = Recipe.read(build.SOURCES, (80, 90))
    header = "kernels/vadd/offset_calculator.cuh"
    after = replace(before, files={**before.files, header: before.files[header] + "// Edited."})
    changed = [u for u in before.units() if before.object_name(u, 0) != after.object_name(u, 0)]
    assert changed and all(unit.startswith("kernels/vadd/") for unit in changed)
    assert "kernels/vadd/vadd_dense.cu" in set(before.units()) - set(changed)


@pytest.mark.slow
def test_finished_objects_outlive_a_failed_build_and_are_linked_again(cache, tmp_path):
    script = f'echo "$*" >> "{tmp_path}/calls"; exec "{require_toolkit().nvcc}" "$@"'
    tools = replace(require_toolkit(), nvcc=fake_nvcc(tmp_path, script))
    files = {"good.cu": 'extern "C" int good() { return 20; }', "other.cu": "not C++"}
    with pytest.raises(Unavailable, match="other"):
        compiler.compile_into(cache, Recipe(files, (80,)), tools)
    files["other.cu"] = 'extern "C" int good(); extern "C" int more() { return good() + 1; }'
    library = compiler.compile_into(cache, Recipe(files, (80,)), tools)
    assert ctypes.CDLL(library).more() == 21
    commands = (tmp_path / "calls").read_text()
    assert (commands.count("good.cu "), commands.count("other.cu ")) == (1, 2)


@pytest.mark.slow
def test_extra_flags_reach_nvcc_and_get_objects_of_their_own(cache, tmp_path, monkeypatch):
    require_toolkit()
    files = {"x.cu": 'extern "C" int sum() { return X + Y; }', "variants.py": "FAMILIES = {}"}
    folder = write_files(tmp_path / "sources", files)
    for x in 1, 2:
        monkeypatch.setenv("PMPP_NVCC_FLAGS", f"-DX={x} -DY=10")
        assert ctypes.CDLL(build.library(Recipe.read(folder, (80,)))).sum() == x + 10


@pytest.mark.slow
def test_compile_error_is_quoted(cache):
    require_toolkit()
    with pytest.raises(Unavailable, match=r"(?s)output is in .*\.log.*undeclared_name"):
        build.library(Recipe({"broken.cu": "int x = undeclared_name;"}, (80,)))
    assert not list(cache.glob("*.so"))
