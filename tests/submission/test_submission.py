"""The standalone KernelBot files."""

import importlib
import itertools
import random
import subprocess
import sys

import pytest
import torch
from support import run_python
from support.toolchain import pretend_cards, require_toolkit
from support.triton_compile import CARDS

from pmpp import cli
from pmpp.catalog import OPS
from pmpp.core.call import Call
from pmpp.csrc.variants import VARIANTS
from pmpp.submission import sources
from pmpp.submission.assemble import BACKENDS, assemble
from pmpp.submission.contract import CONTRACTS
from pmpp.submission.extension import Extension
from pmpp.submission.sizes import SIZES, shapes_of

FILES = list(itertools.product(CONTRACTS, BACKENDS))
#: Sizes, and the elements by which every tensor misses an aligned address.
ODD = {
    "vadd": [((37, 53), 0), ((37, 53), 1), ((1, 1), 0), ((3, 5), 3), ((0, 4), 0)],
    "grayscale": [((37, 53), 0), ((37, 53), 1), ((1, 1), 0), ((2, 5), 3), ((4, 0), 0)],
    "matmul": [
        ((33, 17, 45), 0),
        ((33, 17, 45), 1),
        ((1, 40, 8), 0),
        ((3, 5, 0), 0),
        ((0, 8, 8), 0),
    ],
}
#: Large enough for the large tiles, with unaligned rows.
ODD_AND_LARGE = {"matmul": [((2048, 2047, 1001), 0)]}
BLOCK_PMPP = "import sys; sys.modules['pmpp'] = None\n"


def write(folder, op, backend):
    path = folder / f"{op}_{backend}.py"
    path.write_text(assemble(op, backend), encoding="utf-8")
    return str(path)


def calls(op, sizes_and_offsets):
    return [(shapes_of(op, sizes), offset) for sizes, offset in sizes_and_offsets]


def unbuilt(op):
    """The names in a CUDA file, run up to the line that builds."""
    names = {"__name__": "submission"}
    exec(assemble(op, "cuda").rpartition("custom_kernel = serve")[0], names)
    return names


@pytest.mark.parametrize(("op", "backend"), FILES)
def test_command_prints_the_packages_own_sources(op, backend, capsys):
    assert cli.main(["submission", op, "--backend", backend]) == 0
    text, note = capsys.readouterr()
    assert text == assemble(op, backend)
    assert text.startswith(f"#!POPCORN leaderboard {CONTRACTS[op].leaderboard}\n")
    kernel = "csrc/kernels/step.cpp" if backend == "cuda" else f"triton_ops/{op}/launch.py"
    assert sources.read(kernel) in text
    # KernelBot's two rules on a file's text.
    assert len(text.encode()) <= 1_000_000
    assert not [line for line in text.splitlines() if "stream" in line.lower()]
    assert not note


@pytest.mark.slow
def test_files_are_the_same_from_any_process(tmp_path):
    code = f"""
        import sys
        from pmpp.submission.assemble import assemble
        print(ascii([assemble(*each) for each in {FILES}]), "triton" in sys.modules)
    """
    printed = run_python(code, PYTHONHASHSEED=1, CUDA_VISIBLE_DEVICES="")
    assert printed == f"{[assemble(*each) for each in FILES]!a} False\n"


@pytest.mark.parametrize("op", CONTRACTS)
def test_contract_has_the_librarys_defaults(op):
    contract = CONTRACTS[op]
    data = [torch.empty(0) for _ in contract.shapes]
    call = Call.bind(OPS[op], data[:-1], {})
    assert call.options == contract.options
    assert [*call.tensors][: len(data) - 1] == [*contract.shapes][:-1]
    assert len(call.tensors) + 1 == len(contract.arguments(data))


@pytest.mark.slow
def test_triton_files_run_without_pmpp(tmp_path):
    code = BLOCK_PMPP + "import conftest, triton\nfrom support import submission_checks\n"
    code += "if triton.__version__.startswith('3.6.'): conftest.mend_interpreter()\n"
    for op in CONTRACTS:
        arguments = (write(tmp_path, op, "triton"), op, "cpu", calls(op, ODD[op]))
        code += f"submission_checks.check_file(*{arguments})\n"
    run_python(code, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")


def plans(planner, describe, op, cases):
    """On each card."""
    contract = CONTRACTS[op]
    for (shapes, offset), card in itertools.product(calls(op, cases), CARDS.values()):
        rooms = [
            torch.empty(offset + torch.Size(s).numel(), dtype=contract.dtype, device="meta")
            for s in shapes
        ]
        data = [room[offset:].view(shape) for room, shape in zip(rooms, shapes, strict=True)]
        if data[-1].numel():
            yield planner(describe(*contract.arguments(data), **contract.options), card)


def table_of(file):
    return importlib.import_module(f"{file['PACKAGE']}.csrc.variants").VARIANTS


@pytest.mark.parametrize("op", CONTRACTS)
def test_cuda_file_plans_kernelbots_sizes_as_the_library_does(op):
    file, cases = unbuilt(op), [(sizes, 0) for sizes in SIZES[op]]
    assert file["describe"] is not OPS[op].describe
    own = plans(file["plan"], file["describe"], op, cases)
    for plan, expected in zip(own, plans(OPS[op].cuda, OPS[op].describe, op, cases), strict=True):
        assert plan.text((), (), torch.half) == expected.text((), (), torch.half)


@pytest.mark.parametrize("op", CONTRACTS)
def test_cuda_file_holds_the_kernels_for_any_size_and_no_other_ops(op):
    file, rng = unbuilt(op), random.Random(0)
    cases = [*ODD[op], *ODD_AND_LARGE.get(op, [])]
    for _ in range(60):
        sizes = [rng.choice([1, 8]) * int(2 ** rng.uniform(0, 12)) for _ in SIZES[op][0]]
        cases.append((sizes, rng.choice([0, 0, 1])))
    steps = [
        step for plan in plans(file["plan"], file["describe"], op, cases) for step in plan.steps
    ]
    table = table_of(file)
    assert {step.kernel for step in steps} <= set(table)
    assert {each.name for step in steps for each in step.buffers} <= {
        *CONTRACTS[op].shapes,
        "scratch",
    }
    assert all(name.startswith("gemm" if op == "matmul" else op) for name in table)
    for name, family in VARIANTS.items():
        assert (f"csrc/kernels/{family.header}" in file["FILES"]) or name not in table
    # A kernel's library does not load without the host code that its family shares.
    for folder in {f"csrc/{VARIANTS[name].folder}" for name in table}:
        assert {folder + path.name for path in sources.locate(folder).glob("*.cu")} <= {
            *file["FILES"]
        }


def test_idle_cores_build_the_other_expected_kernels(monkeypatch, tmp_path):
    file, built = unbuilt("matmul"), []
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("MAX_JOBS", "2")
    pretend_cards(monkeypatch, [90], "")

    def load(build):
        built.append(build.label.removeprefix("pmpp_"))
        build.library().parent.mkdir(exist_ok=True)
        build.library().touch()

    def loads(extension, name):
        built.clear()
        extension.load_kernels([name, name])
        return set(built)

    monkeypatch.setattr("pmpp.submission.extension.Build.load", load)
    first, second = (Extension("own", file["FILES"], file["EXPECTED"]) for _ in range(2))
    names = file["EXPECTED"]
    assert loads(first, "gemm_pack_2") == {"gemm_pack_2"}
    assert loads(first, names[-1]) == {names[-1], names[0]}
    assert loads(first, names[0]) == set()
    assert loads(second, names[0]) == {names[0]}  # Already on disk, so nothing waits.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vadd_dense", "grayscale_rows_float32_float32", "gemm_pack_2"])
def test_kernel_source_compiles_alone(name, tmp_path):
    file = unbuilt(name.partition("_")[0].replace("gemm", "matmul"))
    source = Extension("own", file["FILES"], file["EXPECTED"]).kernel(name).cuda
    assert [each for each in VARIANTS if f'"{each}"' in source] == [name]
    (tmp_path / "kernel.cu").write_text(source, encoding="utf-8")
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-arch=sm_80", "-ptx"]
    subprocess.run([require_toolkit().nvcc, *flags, "kernel.cu"], cwd=tmp_path, check=True)
    assert ".entry" in (tmp_path / "kernel.ptx").read_text()


@pytest.mark.slow
def test_cuda_file_builds_and_serves_a_plan(tmp_path):
    """With a kernel that runs on the CPU, and a lock that a killed build left."""
    require_toolkit()
    code = f"""
        {BLOCK_PMPP}
        from support import submission_checks
        submission_checks.check_binding({write(tmp_path, "matmul", "cuda")!r})
    """
    folder = tmp_path / "a folder"
    run_python(
        code,
        TORCH_EXTENSIONS_DIR=folder,
        TORCH_CUDA_ARCH_LIST="9.0",
        CUDA_VISIBLE_DEVICES="",
        MAX_JOBS=1,
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("op", "backend"), FILES)
def test_file_on_the_gpu_without_pmpp(op, backend, tmp_path):
    if backend == "cuda":
        require_toolkit()
    cases = [*((sizes, None) for sizes in SIZES[op]), *ODD[op], *ODD_AND_LARGE.get(op, [])]
    arguments = (write(tmp_path, op, backend), op, "cuda", calls(op, cases))
    code = f"{BLOCK_PMPP}from support import submission_checks as c; c.check_file(*{arguments})"
    print(run_python(code, TORCH_EXTENSIONS_DIR=tmp_path / "cuda"), file=sys.stderr)
