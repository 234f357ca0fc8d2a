"""The K-grouped GEMM, whose groups divide K. It gives the gradients of the experts' weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div
from pmpp.problems.grouped import GroupedProblem
from pmpp.triton_ops.matmul import configs, tiles
from pmpp.triton_ops.matmul import launch as matmul
from pmpp.triton_ops.matmul.configs import Config, method_of
from pmpp.triton_ops.matmul.epilogue import epilogue
from pmpp.triton_ops.matmul.kernel import mainloop, tile_position
from pmpp.triton_ops.matmul.operands import Operand
from pmpp.triton_ops.matmul.tiles import decode, pdl_wait

_LONG = Config(128, 256, 64, warps=8, stages=4, store_n=64)
#: Two or more of these fit an SM, so one CTA's epilogue overlaps another's main loop.
_SHORT = Config(128, 128, 32, warps=4, stages=4, store_n=64)
_SMALL = Config(64, 64, 64, warps=4, stages=4)
#: From this mean length of a group on, the main loop takes longer than the epilogue.
_LONG_GROUP = 1024


@triton.jit(do_not_specialize_on_alignment=["a", "b", "offsets", "out"])
def over_k_kernel(
    a, b, offsets, out, a_strides, b_strides, out_strides, sizes,
    A: tl.constexpr, B: tl.constexpr, OUT: tl.constexpr, METHOD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STORE_N: tl.constexpr,
    GROUP_M: tl.constexpr, INT64: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile of one group for each program. `sizes` is M, N, K, `offsets`' stride, and G."""
    pdl_wait(PDL)
    m, n, k = decode(sizes[0], INT64), decode(sizes[1], INT64), decode(sizes[2], False)
    group, _, tile_m, tile_n = tile_position(
        tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), 1, GROUP_M
    )
    stride = decode(sizes[3], True)
    earlier = tl.zeros((128,), tl.int32)
    for first in range(0, group, 128):
        index = first + tl.arange(0, 128)
        earlier = tl.maximum(earlier, tl.load(offsets + index * stride, index < group, other=0))
    start = tl.minimum(tl.max(earlier, 0), k)
    end = tl.minimum(tl.maximum(tl.load(offsets + group * stride), start), k)

    row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
    accs = mainloop(
        a, b, None, a_strides, b_strides, None, sizes, group, row, column, column, (m, n, end),
        start, tl.cdiv(end - start, BLOCK_K), A, B, 0, METHOD, BLOCK_M, BLOCK_N, 0, BLOCK_K, True,
        INT64,
    )  # fmt: skip
    epilogue(
        accs[0], out, None, None, out_strides, None, None, sizes, group, 0, row, column, OUT, 0, 0,
        None, STORE_N, INT64,
    )  # fmt: skip


def _choose(problem: GroupedProblem, card: Card) -> Config:
    if method_of(problem) != "half":
        return configs.candidates(problem, card)[-1]
    config = _LONG if problem.k >= _LONG_GROUP * problem.groups else _SHORT
    tile_count = configs.tile_count(problem, config)
    if min(problem.m, problem.n) <= _SMALL.block_m or tile_count < card.num_sms:
        config = _SMALL
    fitting = configs.fit_to_card(problem, card, config, vectorized=True)
    assert fitting is not None
    return fitting


def _packed_if_needed(problem: GroupedProblem, source: Operand, transposed: bool) -> Operand:
    """A group may start anywhere, so vectors have to run across K."""
    if method_of(problem) == "bf16x3":
        return source.scratch(torch.bfloat16, 3, transposed)
    if source.has_vectors and source.transposed == transposed:
        return source
    return source.scratch(source.layout.dtype, 1, transposed)


def prepare(
    problem: GroupedProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    """Returns `launch(out, a, b, offsets, **options)`. `config` forces the tile."""
    if problem.a.dtype == torch.float64:
        raise Unsupported("it takes no float64")
    problem = replace(problem, tf32=False)  # Tensor cores read TF32 only along K.
    sources = matmul.sources_of(problem)
    a, b = (
        _packed_if_needed(problem, sources[0], True),
        _packed_if_needed(problem, sources[1], False),
    )
    if problem.k == 0:
        a, b = sources
    pack_a = matmul.prepare_packing(problem, card, sources[0], a)
    pack_b = matmul.prepare_packing(problem, card, sources[1], b)
    out = Operand.of(problem.out, problem.m, problem.n, problem.batch)
    config = config or _choose(problem, card)
    store_n = min(config.store_n if out.has_vectors else matmul.SCALAR_STORE_N, config.block_n)
    kernel = matmul.Launch(
        over_k_kernel,
        ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n) * problem.groups,
        card,
        a_strides=a.strides(),
        b_strides=b.strides(),
        out_strides=out.strides(),
        sizes=tiles.encode(
            problem.m, problem.n, problem.k, problem.offsets_stride or 0, problem.groups
        ),
        A=a.access(),
        B=b.access(),
        OUT=out.access(),
        METHOD=method_of(problem),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        STORE_N=store_n,
        GROUP_M=config.group_m,
        INT64=any(each.needs_int64 for each in (a, b, out)),
        num_warps=config.warps,
        num_stages=config.stages,
    )

    def launch(out: torch.Tensor, *tensors: torch.Tensor, **options: object) -> None:
        a, b, offsets = tensors
        kernel(pack_a(a), pack_b(b), offsets, out)

    return launch
