"""Every config that tuning can pick: it fits its card, and alone gives the default's bits."""

import re
from dataclasses import fields, replace

import pytest
import torch
from support import Guarded, assert_same_bits
from support.matmul import BFLOAT, FLOAT, HALF, fp32_precision, problem_of
from support.triton_compile import CARDS, Case, compile_launches

from pmpp.catalog import OPS
from pmpp.cli.tune import TUNED
from pmpp.core.card import H100, card_of
from pmpp.triton_ops.matmul import configs
from pmpp.tuning.samples import sample as sample_of
from pmpp.tuning.samples import samples_of
from pmpp.tuning.scratch import Scratch
from pmpp.tuning.search import Search
from pmpp.tuning.space import admitted, prepare, space_of

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
L4 = CARDS[89]
#: Only the compiler sees these, so configs that differ in nothing else are one to the interpreter.
FOR_THE_COMPILER = ("warps", "stages", "overlap", "prefetch", "loads", "stores")


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def reachable(op, problem, card, every_shape=True):
    """Each shape, and each detail of each shape or of only the default."""
    space = space_of(OPS[op])
    shapes = admitted(
        OPS[op], problem, card, [space.default(problem, card), *space.shapes(problem, card)]
    )
    starts = shapes if every_shape else shapes[:1]
    details = [config for start in starts for config in space.details(problem, card, start)]
    return admitted(OPS[op], problem, card, [*shapes, *details])


def distinct(found):
    """As few of the configs as still run all of the interpreter's paths."""

    def seen(config):
        return tuple(value for name, value in vars(config).items() if name not in FOR_THE_COMPILER)

    return list({seen(config): config for config in found}.values())


@pytest.mark.parametrize("op", TUNED)
@pytest.mark.parametrize("arch", CARDS)
def test_each_sample_has_its_default_and_rivals_in_the_space(op, arch):
    space, card = space_of(OPS[op]), CARDS[arch]
    assert list(space.VALUES) == [field.name for field in fields(space.Config)]
    for sample in samples_of(OPS[op]):
        problem = sample.call.describe(sample.out)
        found = reachable(op, problem, card, every_shape=False)
        assert found[0] == space.default(problem, card) and len(found) > 2, sample.name


def test_a_sum_in_pieces_is_not_tuned():
    a = meta(2**31 + 1)
    sample = sample_of(OPS["vadd"], "", a, a)
    assert space_of(OPS["vadd"]).bucket(sample.call.describe(sample.out), H100) is None


@pytest.mark.parametrize("arch", CARDS)
def test_no_config_changes_where_fp32_is_rounded(arch):
    card, problem = CARDS[arch], problem_of(*2 * [meta(2048, 2048, dtype=FLOAT)])
    found = reachable("matmul", problem, card)
    assert {config.block_k for config in found} == {configs.bf16x3_block_k(card)}
    assert min(config.block_m for config in found) == 64


def test_a_tile_that_the_card_cannot_hold_is_skipped():
    problem = problem_of(meta(4096, 4096), meta(4096, 4096))
    deep = configs.Config(128, 256, 64, warps=8, stages=4, overlap=False)
    assert admitted(OPS["matmul"], problem, H100, [deep]) == [deep]
    assert admitted(OPS["matmul"], problem, L4, [deep]) == []


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests build kernels for this card")
def test_the_largest_configs_for_an_l4_fit_it():
    operands = meta(4096, 1024), meta(1024, 4096)
    problem = problem_of(*operands)
    found = reachable("matmul", problem, L4)
    found.sort(key=lambda config: -configs.shared_memory(problem, L4, config))
    largest = {(config.block_m, config.block_n): config for config in reversed(found)}
    tiles = [largest[128, 256], largest[128, 128]]
    kernels = compile_launches("matmul", [Case(operands, config=x) for x in tiles], archs=(89,))
    for kernel, config in zip(kernels, tiles, strict=True):
        assert kernel.shared_memory <= configs.shared_memory(problem, L4, config) <= 101_376


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests build kernels for this card")
@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("vadd", (meta(4096), meta(4096))),
        ("grayscale", (meta(4096, 3),)),
        ("matmul", (meta(33, 77), meta(77, 51))),
    ],
)
def test_cache_hints_reach_the_instructions(op, operands):
    sample = sample_of(OPS[op], "", *operands)
    default = space_of(OPS[op]).default(sample.call.describe(sample.out), H100)
    hinted = replace(default, loads="evict_first", stores=".cs")
    (kernel,) = compile_launches(op, [Case(operands, config=hinted)], archs=(90,))
    accesses = set(re.findall(r"\b(?:ld|st)\.global\.[\w:]+", kernel.ptx))
    assert accesses == {"ld.global.L1::evict_first", "st.global.cs"}


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="the next test does this in parallel")
def test_each_matmul_config_alone_leaves_no_gap():
    # With aligned rows, configs with and without TMA both apply.
    a, b = torch.ones(129, 72, dtype=HALF)[:, :65], torch.ones(65, 264, dtype=HALF)[:, :257]
    # A config that is saved for a bucket serves any shape in it, so larger ones supply theirs too.
    others = [problem_of(meta(m, 4096), meta(4096, 4096)) for m in (16, 256, 4096)]
    found = [x for other in others for x in reachable("matmul", other, H100, every_shape=False)]
    problem, unaligned = problem_of(a, b), problem_of(meta(129, 65), meta(65, 257))
    found += [replace(x, tma=False) for x in reachable("matmul", unaligned, H100, False)]
    found = admitted(OPS["matmul"], problem, H100, found)
    assert len({(config.block_m, config.block_n) for config in found}) == 12  # Every tile.
    for config in distinct(found):
        out = Guarded((129, 257), HALF, "cpu")
        prepare(OPS["matmul"], problem, H100, config)(out.tensor, a, b, None, None)
        assert_same_bits(out.tensor, torch.full((129, 257), 65, dtype=HALF))
        out.assert_intact()


U8 = torch.uint8
RAGGED = {
    "vadd dense": ("vadd", meta(17011), meta(17011)),
    "vadd transposed": ("vadd", meta(67, 133), meta(133, 67).T),
    "vadd unaligned": ("vadd", meta(9012)[1:], meta(9014, dtype=FLOAT)[3:]),
    "grayscale aligned": ("grayscale", meta(2, 1008, 3, dtype=FLOAT)[:, :1003]),
    "grayscale cropped": ("grayscale", meta(2, 1005, 4, dtype=U8)[:, 1:, :3]),
    "grayscale strided": ("grayscale", meta(37, 41, 3, dtype=U8).transpose(0, 1)[::2]),
    "matmul tma": ("matmul", meta(129, 72)[:, :65], meta(65, 264)[:, :257]),
    "matmul bf16": ("matmul", meta(264, 328, dtype=BFLOAT), meta(520, 328, dtype=BFLOAT).T),
    "matmul fp32": ("matmul", meta(129, 137, dtype=FLOAT), meta(137, 257, dtype=FLOAT)),
}


@pytest.mark.parametrize(
    "name",
    # The interpreter's sums are NumPy's, whose order depends on the tile.
    [pytest.param(x, marks=[pytest.mark.gpu, pytest.mark.slow] * ("matmul" in x)) for x in RAGGED],
)
def test_every_config_gives_the_defaults_bits(name):
    op, *operands = RAGGED[name]
    # An fp32 result shows differences that rounding to 16 bits would mostly hide.
    sample = sample_of(OPS[op], "", *operands, **({"out_dtype": FLOAT} if op == "matmul" else {}))
    with fp32_precision("none"):
        problem, card = sample.call.describe(sample.out), card_of(DEVICE)
    scratch = Scratch(sample.out, [*sample.call.tensors.values()], sample.call.options, DEVICE)
    found = reachable(op, problem, card, every_shape=DEVICE.type == "cpu")
    found = distinct(found) if DEVICE.type == "cpu" else found
    search = Search(OPS[op], problem, card, scratch)
    assert list(search.proven(found)) == found, search.rejected
