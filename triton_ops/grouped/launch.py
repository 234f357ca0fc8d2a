"""Turns a grouped or gated problem into launches: any packing passes, and the product."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from triton import next_power_of_2

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import ceil_div
from pmpp.problems.grouped import GroupedProblem
from pmpp.triton_ops.grouped.configs import choose
from pmpp.triton_ops.grouped.kernel import grouped_kernel
from pmpp.triton_ops.matmul import launch as matmul
from pmpp.triton_ops.matmul import tiles
from pmpp.triton_ops.matmul.configs import Config, levels_of, method_of
from pmpp.triton_ops.matmul.operands import Operand

#: The fewest and most groups that a program holds at a time: kernel variants against registers.
_WINDOWS = 128, 512


def prepare(
    problem: GroupedProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    """Returns `launch(out, *tensors, **options)` for either op. `config` forces the tile."""
    if problem.a.dtype == torch.float64:
        raise Unsupported("it takes no float64")
    if problem.groups == 0:
        return _clear

    sources = [*matmul.sources_of(problem)]
    if problem.up is not None:
        sources.append(Operand.of(problem.up, problem.k, problem.n, problem.batch))
    read = [matmul.packed_if_needed(problem, card, sources[0], problem.n, k_runs_down=False)]
    if problem.is_grouped and read[0].transposed and problem.k:
        # A group starts at any row, which a vector or TMA cannot do along the contiguous axis.
        read[0] = sources[0].scratch(read[0].layout.dtype, read[0].planes, transposed=False)
    read += [_weight_packed_if_needed(problem, card, each) for each in sources[1:]]
    packs = [matmul.prepare_packing(problem, card, *x) for x in zip(sources, read, strict=True)]
    multiply = _prepare_product(problem, card, config, read)

    def grouped(out: torch.Tensor, *tensors: torch.Tensor, **options: object) -> None:
        a, b, offsets, bias = tensors
        multiply(packs[0](a), packs[1](b), None, offsets, bias, out)

    def gated(out: torch.Tensor, *tensors: torch.Tensor, **options: object) -> None:
        a, gate, up, offsets = tensors
        results = out if problem.keeps_sums else (out,)
        multiply(packs[0](a), packs[1](gate), packs[2](up), offsets, None, *results)

    return grouped if problem.up is None else gated


def _weight_packed_if_needed(problem: GroupedProblem, card: Card, source: Operand) -> Operand:
    """The kernel cuts fp32 into pieces itself, since a copy would hold the unused experts too."""
    if method_of(problem) != "bf16x3":
        return matmul.packed_if_needed(
            problem, card, source, problem.m // problem.groups, k_runs_down=True
        )
    return source if source.has_vectors else source.scratch(torch.float32, 1, source.transposed)


def _clear(out: torch.Tensor | tuple[torch.Tensor, ...], *tensors: object, **_: object) -> None:
    for each in out if isinstance(out, tuple) else (out,):
        each.zero_()


def _prepare_product(
    problem: GroupedProblem, card: Card, config: Config | None, read: list[Operand]
) -> Callable[..., None]:
    """`read` is `a` and the weights, as the kernel reads them."""
    a, b, up = read[0], read[1], read[-1]
    out = Operand.of(problem.out, problem.m, problem.n, problem.batch)
    if problem.is_grouped and out.transposed:  # As for `a`, it then has no vectors.
        out = replace(out, layout=replace(out.layout, misalignment=out.layout.dtype.itemsize))
    has_vectors, fits_tma = all(x.has_vectors for x in read), matmul.takes_tma(card, *read)
    config = config or choose(problem, card, has_vectors or fits_tma)
    loads = fits_tma and (config.tma or not has_vectors)
    # TMA would store a tile's rows beyond its group's end.
    stores = loads and out.fits_tma(card) and out.has_vectors and not problem.is_grouped
    block_n = config.block_n // problem.weights
    store_n = min(config.store_n, block_n if out.has_vectors else matmul.SCALAR_STORE_N, block_n)
    count = math.prod(problem.batch)
    most = problem.most_row_tiles(config.block_m) * ceil_div(problem.n, block_n)
    window = min(max(next_power_of_2(problem.groups), _WINDOWS[0]), _WINDOWS[1])
    levels = levels_of(problem.k, problem.chunk)
    arguments = matmul.epilogue_arguments(problem, *read, out)
    kernel = matmul.Launch(
        grouped_kernel,
        min(most, card.num_sms * config.residents),
        card,
        a_strides=a.strides(loads),
        b_strides=b.strides(loads),
        up_strides=up.strides(loads),
        out_strides=out.strides(stores),
        sizes=tiles.encode(
            *(problem.m, problem.n, problem.k, ceil_div(max(problem.k, 1), config.block_k)),
            *(count, problem.offsets_stride or 0, *problem.batch),
        ),
        A=a.access(loads, config.loads),
        B=b.access(loads, config.loads),
        UP=up.access(loads, config.loads),
        OUT=out.access(stores, config.stores),
        METHOD=method_of(problem),
        BLOCK_M=config.block_m,
        BLOCK_N=block_n,
        BLOCK_K=config.block_k,
        STORE_N=store_n,
        GROUP_M=config.group_m,
        WINDOW=window,
        ONE_WINDOW=problem.groups <= window,
        FLATTEN=config.overlap and loads and not levels,
        CHUNK=problem.chunk if levels else 0,
        LEVELS=levels,
        ZERO_SIGN=problem.a.dtype != torch.float16,
        num_warps=config.warps,
        num_stages=config.stages,
        **{name: arguments[name] for name in ("bias_strides", "BIAS", "ACTIVATION", "INT64")},
    )
    a_base = a.base(loads, config.block_m, config.block_k)
    b_base, up_base = (x.base(loads, config.block_k, block_n) for x in (b, up))
    out_base = out.base(stores, config.block_m, store_n)

    def multiply(*tensors: torch.Tensor | None) -> None:
        a, b, up, offsets, bias, *results = tensors
        outs = [*map(out_base, results), None, None]
        kernel(a_base(a), b_base(b), None if up is None else up_base(up), offsets, bias, *outs[:3])

    return multiply
