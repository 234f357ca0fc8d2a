"""The sanitizer's cases reach every kernel variant, and its driver fails when it should."""

import collections
import itertools
import random
import re
import sys
import time

import pytest
import torch
from support.grayscale import DTYPES

from pmpp.core.card import H100
from pmpp.csrc.variants import VARIANTS
from pmpp.gemm.sm90.general.launch import Store
from pmpp.gemm.sm90.general.tiling import SHIFTED, TILINGS
from pmpp.triton_ops.matmul import configs
from trust import calls, drawn, sanitize, variants, workers
from trust.cases import Case, Layout


@pytest.fixture(scope="module")
def cases():
    found = collections.defaultdict(list)
    for case in variants.cases(H100):
        found[case.backend, "matmul" if case.op == "_matmul_activated" else case.op].append(case)
    return found


def reached(cases, op):
    return {instance for case in cases["cuda", op] for instance in variants.instances(case)}


def registered(op):
    return {name for name in VARIANTS if name.startswith(op)}


def test_every_vadd_kernel_is_reached(cases):
    words = [
        (1, False),
        (2, False),
        (4, False),
        (8, False),
        (4, True),
        (8, True),
    ]  # `with_fragment`
    built = {(name, *word) for name in registered("vadd") for word in words}
    built -= {(name, size, True) for name in registered("vadd_dense") for size in (4, 8)}
    built -= {("vadd_rows_unaligned", 8, False), ("vadd_rows_unaligned", 8, True)}
    assert reached(cases, "vadd") == built


def test_every_grayscale_kernel_is_reached(cases):
    shapes = {True: [(3, 1), (1, 3), (1, 4), (1, 1)], False: [()]}  # `rows_kernel_for`
    built = {(name, *shape) for name in registered("grayscale") for shape in shapes["rows" in name]}
    assert reached(cases, "grayscale") == built


def test_every_cuda_variant_is_reached(cases):
    ops = [op for backend, op in cases if backend == "cuda"]
    assert {name for op in ops for name, *_ in reached(cases, op)} == set(VARIANTS)


def test_every_general_tiling_wraps_its_pipeline_over_several_tiles(cases):
    wrapped = set()
    for case in cases["cuda", "matmul"]:
        for step in calls.cuda_plan(case).steps:
            if "sm90_general" in step.kernel and case.forced:
                assert step.settings["blocks"] == step.settings["cluster_size"]
                if variants.wraps_its_pipeline(step.settings):
                    wrapped.add((step.kernel.split("_")[3], case.forced, "shifted" in step.kernel))
    known = {(form, tiling, False) for form in TILINGS for tiling in TILINGS[form]}
    known |= {(form, tiling, True) for form in ("float16", "bfloat16") for tiling in SHIFTED}
    assert known - wrapped == set()


def test_every_general_variant_takes_every_store_that_it_has(cases):
    found = reached(cases, "matmul")
    for name in registered("gemm_sm90_general"):
        stores = Store if "float16" in name else [Store.DIRECT]
        assert {(name, each) for each in stores} <= found


def test_every_triton_matmul_config_is_reached(cases):
    def tile(config):
        return config.block_m, config.block_n, config.block_k, config.warps

    found = collections.defaultdict(set)
    for case in cases["triton", "matmul"]:
        if case.forced:
            with calls.precision_of(case):
                found[configs.method_of(case.problem())].add(tile(case.forced))
    known = {**configs._CONFIGS, "bf16x3": sum(configs._BF16X3_CONFIGS.values(), ())}
    for method, listed in known.items():
        assert set(map(tile, listed)) <= found[method], method


def test_every_default_config_of_vadd_and_grayscale_is_reached(cases):
    def layout(*shape, dtype, turned=False, offset=0):
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        return Layout.of(tensor.T if turned else tensor)._replace(offset=offset)

    rng, found = random.Random(0), set()
    for op in "vadd", "grayscale":
        found.update(map(variants.triton_config, cases["triton", op]))
    for dtype, power, offset in itertools.product(DTYPES, range(3, 15), (0, 1, 4, 8)):
        n = 2**power + rng.choice([0, 0, 1])
        square = layout(n, n, dtype=dtype)
        other = layout(n, n, dtype=dtype, turned=offset < 1, offset=offset)
        image, grey = layout(n, 3, dtype=dtype, offset=offset), layout(n, dtype=rng.choice(DTYPES))
        for op, inputs, out in ("vadd", (square, other), square), ("grayscale", (image,), grey):
            assert variants.triton_config(Case("", op, "triton", inputs, out, card=H100)) in found


def test_every_triton_kernel_is_launched_and_passes_the_filter(cases):
    launched = set()
    for case in (each for key, own in cases.items() if key[0] == "triton" for each in own):
        for kernel, arguments in drawn.triton_launches(case):
            # Triton 3.9 warns unless it is told, and its default is about to change.
            assert "enable_fp_fusion" in arguments, kernel
            launched.add(kernel)
    assert launched == sanitize.triton_kernels()
    assert {f"kns={name}" for name in launched} < set(sanitize.command("", "memcheck", 0))


CLEAN = "========= COMPUTE-SANITIZER\ncase: one\n========= ERROR SUMMARY: 0 errors\n"
RACE = """========= COMPUTE-SANITIZER
case: two
========= Warning: Race reported between Write access at f+0x10 in a.cu:3
=========     and Read access at f+0x30 in a.cu:5 [8 hazards]
========= 
========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)
"""  # noqa: W291


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (CLEAN, []),
        (CLEAN.replace("ERROR SUMMARY: 0 errors", "RACECHECK SUMMARY: 0 hazards displayed"), []),
        (RACE, ["Race reported.*a.cu:5.*near two", "1 hazard"]),
        ("case: one\n", ["no summary"]),
        (CLEAN + "========= Error: Device not supported\n", ["not supported"]),
    ],
)
def test_only_a_clean_summary_passes(tmp_path, log, expected):
    (tmp_path / "tool.log").write_text(log)
    for finding, pattern in zip(sanitize.findings(tmp_path / "tool.log"), expected, strict=True):
        assert re.search(pattern, finding)


@pytest.mark.slow
def test_a_worker_is_restarted_after_a_crash_and_stopped_at_the_deadline(tmp_path):
    code = ["1 / 0", "import os; os._exit(9)", "pass", "import time; time.sleep(600)", "pass"]
    shard = workers.Shard(tmp_path / "shard.log", exec, code[:3])
    failed, crashed = workers.run([shard], time.monotonic() + 600)
    assert "ZeroDivisionError" in failed and "exit status 9" in crashed and shard.errors[2] is None
    idle = [sys.executable, "-c", code[3]]
    (late,) = workers.run([workers.Shard(shard.log, exec, code, idle)], time.monotonic() + 0.2)
    assert "timed out" in late
    (hung,) = workers.run([workers.Shard(shard.log, exec, code[4:], idle)], float("inf"), 0.2)
    assert "hung" in hung
