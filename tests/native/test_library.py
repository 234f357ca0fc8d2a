"""Builds the whole CUDA library, once, and has its own C++ read every kind of plan with no GPU."""

import contextlib
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from support.toolchain import fake_nvcc, python, require_toolkit, write_files
from support.triton_compile import CARDS
from trust import calls, drawn, variants
from trust.cases import OPS

from pmpp.core.errors import Unsupported
from pmpp.csrc.variants import FAMILIES, VARIANTS
from pmpp.native import build
from pmpp.native.builder import targets
from pmpp.native.builder.recipe import NVCC_FLAGS, Recipe

pytestmark = pytest.mark.slow

#: Bytes of stack for a kernel: room for a few spills, but not for an array that left its registers.
STACK = 32
#: The kernels known to need more, by a pattern for the card and the mangled name.
LARGER_STACKS = {
    # A thread's pending sums are indexed by the tree's level, so they are in memory by design.
    r"reduce_rowsI": 672,
    r"6reduce.*4scanI": 256,
    # With four rows for each thread, a few values wait on the stack between the passes.
    r"(softmax|mean)_rowsI": 64,
    # The scores and two gradients leave few registers for the addresses of a mask's tile.
    r"attention_backward_kernel.*Li128ELb1ELb1E": 64,
}


def build_reader(library, folder):
    """A function from lines of plans to what plan_reader.cpp says of each."""
    source, program = Path(__file__).parents[1] / "support" / "plan_reader.cpp", folder / "reader"
    home = require_toolkit().home
    flags = [
        f"-I{build.SOURCES}",
        f"-I{home}/include",
        "-std=c++17",
        "-rdynamic",
    ]
    libraries = [library, "-Wl,--allow-shlib-undefined"]
    subprocess.run(["c++", *flags, source, "-o", program, *libraries], check=True)

    def read(lines):
        options = {"env": {"LD_LIBRARY_PATH": f"{home}/lib:{home}/lib64"}, "capture_output": True}
        done = subprocess.run([program], input="\n".join(lines), text=True, **options)
        verdicts = done.stdout.splitlines()
        assert done.returncode == 0, f"{done.stderr}\nat {lines[len(verdicts) :][:1]}"
        return verdicts

    return read


def planned_steps():
    """Those of the sanitizer's cases, and the planners' own choices for random calls."""
    cases = [case for case in variants.cases(CARDS[90]) if case.backend == "cuda"]
    for op in (name for name, op in OPS.items() if op.cuda):
        for index, case in enumerate(drawn.drawn(op, "cuda", 250)):
            cases.append(replace(case, card=CARDS[89 if index % 3 == 0 else 90]))
    steps = []
    for case in cases:
        with contextlib.suppress(Unsupported):
            steps += calls.cuda_plan(case).steps
    return steps


def check_plans(read):
    steps = planned_steps()
    verdicts = zip(steps, read([step.line() for step in steps]), strict=True)
    assert {(step.kernel, verdict) for step, verdict in verdicts if verdict != "ok"} == set()
    assert {step.kernel for step in steps} == set(VARIANTS)

    step = next(step for step in steps if step.kernel == "vadd_dense")
    line = step.line()
    faults = {
        line + " extra=1": "never read: extra",
        line.replace(" vectors=", " renamed="): "has no setting vectors",
        line.replace(" vectors=", " vectors=1,"): "needs one value for vectors",
        line.replace(" threads=", " threads=99"): "1 to 1024 threads",
        line.replace("vadd_dense", "vadd_gone"): "no kernel named vadd_gone",
    }
    for verdict, expected in zip(read(list(faults)), faults.values(), strict=True):
        assert expected in verdict


def stack_for(name, arch):
    kernel = f"sm_{arch} {name}"
    return next((size for kind, size in LARGER_STACKS.items() if re.search(kind, kernel)), STACK)


def check_machine_code(path, arch):
    # Each piece of machine code records the options that ptxas was given.
    assert f"-arch sm_{arch} ".encode() in path.read_bytes()
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    assert stacks
    assert not [(name, size) for name, size in stacks if int(size) > stack_for(name, arch)]


def test_library_builds_for_hopper_loads_and_reads_every_plan(tmp_path, request):
    """One test, so that no second worker waits for the build. Objects are kept between runs."""
    nvcc, cache = require_toolkit().nvcc, request.config.cache.mkdir("pmpp")
    hidden = {}
    if nvcc.is_relative_to(Path(torch.__file__).parents[1]):  # NVIDIA's wheels must suffice.
        broken = fake_nvcc(tmp_path / "system toolkit", "exit 1")
        hidden = {"PATH": f"{broken.parent}{os.pathsep}{os.environ['PATH']}"}
    assert hidden or not os.environ.get("PMPP_TEST_REQUIRE_NVCC"), f"{nvcc} is not the wheel's"
    variables = {"PMPP_CACHE_DIR": cache, "TORCH_CUDA_ARCH_LIST": "9.0"}
    library = Path(python("-m", "pmpp", "build", **variables, **hidden).stdout.strip())

    script = "import torch, pmpp.native.build as b; b.load(); print(*torch.ops.loaded_libraries)"
    done = python("-c", script, **variables, CUDA_HOME=tmp_path / "no toolkit")
    assert str(library) in done.stdout
    check_plans(build_reader(library, tmp_path))
    check_machine_code(library, "90a")


@pytest.mark.parametrize("arch", [80, 120])
def test_a_variant_of_each_family_compiles_for_the_oldest_and_newest_cards(arch, tmp_path):
    """A family's variants share their source, so all of them would only take five times as long."""
    recipe = Recipe.read(build.SOURCES, (arch,))
    portable = [family for family in FAMILIES.values() if not family.architectures]
    units = dict(family.unit([*family.variants][-1:]) for family in portable)
    written = [unit for unit in recipe.units() if (build.SOURCES / unit).exists()]
    write_files(tmp_path, {**recipe.files, **units})
    flags = ["-std=c++17", "--expt-relaxed-constexpr", *NVCC_FLAGS, targets.gencode(arch), "-cubin"]
    for unit in [*units, *(each for each in written if each.endswith(".cu"))]:
        command = [require_toolkit().nvcc, *flags, unit, "-o", "unit.cubin"]
        subprocess.run(command, cwd=tmp_path, check=True)
        if unit in units:
            check_machine_code(tmp_path / "unit.cubin", arch)
