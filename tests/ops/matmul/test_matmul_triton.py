"""The Triton back end of matmul: its planning, each config alone, and its build for each card."""

import random
from dataclasses import replace

import pytest
import torch
from support import Guarded, assert_same_bits
from support.matmul import BFLOAT, FLOAT, HALF, each_triton_config, integers, oracle, problem_of
from support.triton_compile import CARDS, Case, compile_launches

from pmpp.core.card import H100, card_of
from pmpp.triton_ops.matmul import configs, prepare

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("dtype", "k"), [(HALF, 65), (FLOAT, 137)], ids=str)
def test_each_config_alone_covers_ragged_edges(dtype, k):
    like = {"dtype": dtype, "device": DEVICE}
    a, b = integers(129, 144, **like)[:, :k], integers(k, 264, **like)[:, :257]
    out = Guarded((129, 257), dtype, DEVICE, strides=(264, 1))
    for _ in each_triton_config(a, b, out=out.tensor):
        assert_same_bits(out.tensor, oracle(a, b).to(dtype))
        out.assert_intact()


@pytest.mark.parametrize("tma", [True, False])
def test_few_programs_walk_many_tiles(tma):
    like = {"dtype": HALF, "device": DEVICE}
    a, b = integers(2, 200, 72, **like), integers(2, 72, 136, **like)
    out = Guarded((2, 200, 136), HALF, DEVICE)
    card = replace(card_of(a.device), num_sms=5)
    config = configs.Config(64, 64, 64, warps=4, stages=3, group_m=3, tma=tma)
    prepare(problem_of(a, b, out=out.tensor), card, config)(out.tensor, a, b, None, None)
    assert_same_bits(out.tensor, oracle(a, b).to(HALF))
    out.assert_intact()


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_chunk_is_split_only_when_allowed(batch_invariant):
    problem = problem_of(meta(16, 65536), meta(65536, 1024), batch_invariant=batch_invariant)
    _, slice_k = configs.choose(problem, H100)
    assert (slice_k >= problem.k) == batch_invariant


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 4096, 4096), (512, 512, 512), (2048, 3072, 2048), (8192, 8192, 8192)]
)
def test_tiles_fill_the_card(m, n, k):
    problem = problem_of(meta(m, k), meta(k, n))
    count = configs.tile_count(problem, configs.choose(problem, H100)[0])
    assert count / (count + -count % H100.num_sms) > 0.9


@pytest.mark.parametrize(
    ("m", "n", "k", "tile"),
    [
        (128, 128, 128, (64, 32)),
        (512, 512, 512, (64, 32)),
        (1024, 1024, 1024, (64, 128)),
        (2048, 2048, 2048, (128, 256)),
        (2048, 3072, 2048, (256, 192)),
        (4096, 5120, 4096, (128, 256)),
        (8192, 8192, 8192, (128, 256)),
        (16, 4096, 4096, (16, 32)),
        (16, 14336, 4096, (16, 64)),
    ],
)
def test_the_cost_model_picks_the_tile_that_was_fastest_on_an_h100(m, n, k, tile):
    config, _ = configs.choose(problem_of(meta(m, k), meta(k, n)), H100)
    assert (config.block_m, config.block_n) == tile


@pytest.mark.parametrize(
    ("dtype", "tf32", "depth"),
    [(HALF, False, 4096), (FLOAT, True, 4096), (FLOAT, False, 4096), (FLOAT, False, 64)],
    ids=["half", "tf32", "bf16x3", "fma"],
)
def test_each_default_tile_is_chosen_somewhere_and_only_where_it_fits(dtype, tf32, depth):
    rng, offered, chosen = random.Random(0), set(), set()
    for _ in range(200):
        m, n = (8 * int(2 ** rng.uniform(0, 11)) for _ in range(2))
        n += 32 * tf32  # A thinner product does not use TF32.
        problem = problem_of(meta(m, depth, dtype=dtype), meta(depth, n, dtype=dtype))
        problem = replace(problem, tf32=tf32)
        for card in CARDS.values():
            config, _ = configs.choose(problem, card)
            assert configs.shared_memory(problem, card, config) <= card.shared_memory
            chosen.add((config.block_m, config.block_n, config.block_k))
            offered |= {
                (x.block_m, x.block_n, x.block_k) for x in configs.candidates(problem, card)
            }
    assert chosen == offered


def test_fp32_refuses_a_config_that_would_change_its_bits():
    problem = problem_of(meta(256, 256, dtype=FLOAT), meta(256, 256, dtype=FLOAT))
    with pytest.raises(ValueError, match="block_k=64, not 32"):
        prepare(problem, H100, configs.Config(64, 64, 32, warps=4, stages=2))


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests build the kernels for this card")
@pytest.mark.parametrize("arch", CARDS)
def test_kernels_build_and_fit(arch):
    large, wide = meta(4096, 1024), meta(4096, 4096, dtype=FLOAT)
    fused = {"activation": "gelu", "out_dtype": FLOAT}
    cases = [
        Case((large, large.T)),
        Case((large.to(BFLOAT), meta(1024, 4096, dtype=BFLOAT), wide[0], wide), fused),
        Case((meta(2, 1023, 515), meta(2, 515, 1021))),
        Case((meta(1, 4096), wide.to(HALF).T)),
        Case((meta(64, 65536), meta(65536, 64)), {"batch_invariant": False}),
        Case((wide, wide)),
        Case((meta(2**15, 20000), meta(20000, 32))),
        Case((meta(2048, 1024), meta(1024, 3072))),
        Case((meta(7, 33, dtype=FLOAT), meta(33, 5, dtype=FLOAT))),
    ]
    kernels = compile_launches("matmul", cases, archs=(arch,))
    assert {each.name for each in kernels} == {
        "pack_kernel",
        "matmul_kernel",
        "split_k_reduce_kernel",
    }
    ptx = kernels[0].ptx
    assert {90: "wgmma", 100: "tcgen05.mma"}.get(arch, "mma.sync") in ptx
    assert ("cp.async.bulk.tensor" in ptx) == (arch in (90, 100))
    assert ("griddepcontrol.wait" in ptx) == (arch >= 90)
