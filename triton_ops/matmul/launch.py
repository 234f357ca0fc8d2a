"""Turns a problem into launches: any packing, the product, and any split-K reduction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems.matmul import RADIX, MatmulProblem
from pmpp.triton_ops.matmul import configs, tiles
from pmpp.triton_ops.matmul.configs import Config, method_of
from pmpp.triton_ops.matmul.epilogue import split_k_reduce_kernel
from pmpp.triton_ops.matmul.kernel import matmul_kernel
from pmpp.triton_ops.matmul.operands import Operand
from pmpp.triton_ops.matmul.pack import pack_kernel

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: Packing costs a launch and a pass over the operand, so it needs this many multiply-adds in all,
#: and this many uses of each element.
_PACK_MIN_WORK, _PACK_MIN_REUSE = 2**26, 65
#: Tiles of the two memory-bound kernels: large enough to keep loads in flight, yet many.
_PACK_TILE, _TRANSPOSE_TILE, _REDUCE_TILE = (8, 256), (64, 64), (8, 64)
#: Scalar stores need an address for each element, so a wider epilogue would spill.
_SCALAR_STORE_N = 32
#: The groups that a program holds in registers. A floor saves kernel variants, and a cap registers.
_MIN_WINDOW, _MAX_WINDOW = 128, 512


class Launch:
    """A kernel with all its arguments bound but the leading ones, which are its tensors.

    `operands` describe the first of those tensors. They give the kernel's `NAME_layout` and `INT64`
    arguments. Where an operand is None, the kernel gets None in place of the tensor.
    """

    def __init__(
        self, kernel: Any, programs: int, card: Card, *operands: Operand | None, **arguments: Any
    ) -> None:
        names, pdl = kernel.arg_names, card.arch >= 90 and not tiles.INTERPRETED.value
        options = {name: value for name, value in arguments.items() if name not in names}
        int64 = any(each.needs_int64 for each in operands if each)
        arguments |= {"INT64": int64, "PDL": pdl}
        for name, each in zip(names, operands, strict=False):
            arguments[f"{name}_layout"] = each and each.kernel_layout(int64)
        self._bases = [each.base() if each else lambda tensor: None for each in operands]
        self._rest = [arguments[name] for name in names if name in arguments]
        self._options = {**options, "launch_pdl": pdl, "enable_fp_fusion": False}
        self._kernel, self._grid = kernel, (programs, 1, 1)
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *tensors: Any) -> None:
        pairs = zip_longest(self._bases, tensors)
        bases = [base(x) if base and x is not None else x for base, x in pairs]
        if self._compiled is not None:
            self._compiled(*bases, *self._rest)  # Skips Triton's search for the variant.
            return
        compiled = self._kernel[self._grid](*bases, *self._rest, **self._options)
        if compiled is not None:  # It is None in the interpreter, and while a plan is recorded.
            self._compiled = compiled[self._grid]


class Setup(NamedTuple):
    """What is settled for a problem before any config is, and the default config."""

    #: As the product reads them, which is after any packing.
    a: Operand
    b: Operand
    out: Operand
    default: Config
    #: The length of K that one program sums.
    slice_k: int


def setup_for(problem: MatmulProblem, card: Card) -> Setup:
    a, b, out = operands_of(problem)
    a = packed_if_needed(problem, card, a, reuse=problem.n, k_runs_down=False)
    b = packed_if_needed(problem, card, b, reuse=problem.m, k_runs_down=True)
    default, slice_k = configs.choose(problem, card, is_vectorized(card, a, b))
    if method_of(problem) == "half" and not (a.has_vectors and b.has_vectors):
        default = replace(default, tma=True)  # Pointers beat TMA only if they load vectors.
    return Setup(a, b, out, default, slice_k)


def prepare(
    problem: MatmulProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    """Returns `launch(out, a, b, bias, residual, **options)`. `config` forces the tile."""
    if problem.a.dtype not in _DTYPES:
        raise TypeError(
            f"pmpp.matmul: a has dtype {problem.a.dtype}; the Triton back end supports "
            f"{', '.join(map(str, _DTYPES))}"
        )
    block_k = configs.bf16x3_block_k(card)
    if config and method_of(problem) == "bf16x3" and config.block_k != block_k:
        raise ValueError(f"pmpp.matmul: fp32 needs block_k={block_k}, not {config.block_k}")

    a, b, out, default, slice_k = setup_for(problem, card)
    config, splits = config or default, ceil_div(problem.k, slice_k)
    # With split-K the product writes partials, and each level of a tree adds up `RADIX` of them.
    targets = []
    while splits > 1:
        targets.append(out.scratch(torch.float32, splits, transposed=False))
        splits = ceil_div(splits, RADIX)
    scratch_sizes = [each.elements for each in targets]
    targets.append(out)
    num_tiles = configs.tile_count(problem, config) * targets[0].planes
    product = prepare_product(problem, card, config, (a, b), targets[0], num_tiles, slice_k)
    levels = [_prepare_reduction(problem, card, *pair) for pair in pairwise(targets)]

    def launch(out: Any, a: Any, b: Any, bias: Any = None, residual: Any = None, **_: Any) -> None:
        results = [*(a.new_empty(size, dtype=torch.float32) for size in scratch_sizes), out]
        product((a, b), results[0], bias, residual)
        for level, (partials, result) in zip(levels, pairwise(results), strict=True):
            level(partials, result, bias, residual)

    return launch


def takes_tma(card: Card, *operands: Operand) -> bool:
    return all(operand.fits_tma(card) for operand in operands)


def is_vectorized(card: Card, *operands: Operand, tma: bool = True) -> bool:
    """Whether all can be read 16 bytes at a time, through pointers or, if `tma`, by TMA."""
    return all(each.has_vectors for each in operands) or (tma and takes_tma(card, *operands))


def operands_of(problem: MatmulProblem) -> tuple[Operand, ...]:
    """`a`, `b` and `out`."""
    m, n, k = problem.m, problem.n, problem.k
    matrices = (problem.a, m, k), (problem.b, k, n), (problem.out, m, n)
    return tuple(Operand.of(*each, problem.batch) for each in matrices)


def packed_if_needed(
    problem: MatmulProblem, card: Card, source: Operand, reuse: int, k_runs_down: bool
) -> Operand:
    """`source`, or the packed copy that the product reads in its place."""
    method = method_of(problem)
    if method == "bf16x3":
        return source.scratch(torch.bfloat16, 3, source.transposed)
    if method == "tf32":
        # Tensor cores read 32-bit operands only along K.
        return source.scratch(torch.float32, 1, transposed=k_runs_down)
    work = problem.m * problem.n * problem.k * math.prod(problem.batch)
    pays = work >= _PACK_MIN_WORK and reuse >= _PACK_MIN_REUSE
    if method == "half" and pays and not is_vectorized(card, source):
        return source.scratch(source.layout.dtype, 1, source.transposed)
    return source


def prepare_product(
    problem: MatmulProblem,
    card: Card,
    config: Config,
    inputs: Sequence[Operand],
    out: Operand,
    num_tiles: int,
    slice_k: int,
    grouped: str | None = None,
    offsets_stride: int | None = None,
) -> Callable[..., None]:
    """Returns `product(inputs, out, bias, residual, offsets, gate_out, up_out)`.

    `inputs` are `a` and one weight, or two for a gated product, and are packed if they are scratch.
    Each plane of `out` gets the product over `slice_k` of K. `grouped` is the kernel's `GROUPED`,
    and with "m", `num_tiles` is only a bound.
    """
    gated = len(inputs) == 3
    block_n2 = config.block_n // 2 if gated else 0 if config.block_n % 3 else config.block_n // 3
    block_m, block_n, block_k = config.block_m, config.block_n - block_n2, config.block_k
    store_n = min(config.store_n if out.has_vectors else _SCALAR_STORE_N, block_n2 or block_n)
    tma_loads = config.tma and takes_tma(card, *inputs)
    # TMA would store a tile's rows beyond its group's end.
    tma_stores = tma_loads and out.fits_tma(card) and out.has_vectors and grouped != "m"

    def loaded(operand: Operand, rows: int, columns: int) -> Operand:
        return replace(operand, tma_tile=(rows, columns) if tma_loads else None, hint=config.loads)

    out = replace(out, tma_tile=(block_m, store_n) if tma_stores else None, hint=config.stores)
    slice_k = max(min(slice_k, problem.k), 1)
    levels = 0 if grouped == "k" else configs.levels_of(slice_k, problem.chunk)
    groups = problem.batch[0] if grouped == "m" else 1
    window = min(max(next_power_of_2(groups), _MIN_WINDOW), _MAX_WINDOW)
    sizes = problem.m, problem.n, problem.k, out.planes, ceil_div(slice_k, block_k), num_tiles
    kernel = Launch(
        matmul_kernel,
        # Groups along K differ in length, so a program for each tile balances them best.
        num_tiles if grouped == "k" else min(num_tiles, card.num_sms * config.ctas_per_sm),
        card,
        loaded(inputs[0], block_m, block_k),
        loaded(inputs[1], block_k, block_n),
        loaded(inputs[-1], block_k, block_n2) if block_n2 else None,
        *(out, *_addends(problem, out), out, out),
        sizes=tiles.encode(*sizes, offsets_stride or 0, *problem.batch),
        ACTIVATION=problem.activation if out.planes == 1 else None,
        GATED=gated,
        GROUPED=grouped,
        WINDOW=window,
        ONE_WINDOW=groups <= window,
        METHOD=method_of(problem),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_N2=block_n2,
        BLOCK_K=block_k,
        STORE_N=store_n,
        GROUP_M=config.group_m,
        # Overlapping keeps two tiles' addresses live, which only descriptors make cheap.
        FLATTEN=config.overlap and tma_loads and out.planes == 1 and not levels,
        SPLIT_K=out.planes > 1,
        CHUNK=problem.chunk if levels else 0,
        LEVELS=levels,
        ZERO_SIGN=problem.a.dtype != torch.float16,  # fp16 products cannot underflow fp32.
        num_warps=config.warps,
        num_stages=config.stages,
    )
    packs = [_prepare_packing(problem, card, each) for each in inputs]

    def product(
        inputs: Sequence[Any], out: Any, bias: Any, residual: Any, offsets: Any = None, *kept: Any
    ) -> None:
        a, *weights = (pack(each) for pack, each in zip(packs, inputs, strict=True))
        kernel(a, weights[0], weights[-1], out, bias, residual, *(kept or (None, None)), offsets)

    return product


def _addends(problem: MatmulProblem, out: Operand) -> list[Operand | None]:
    """The bias and the residual of a launch that writes `out`. Partials get neither."""
    return [
        replace(Operand.of(x, problem.m, problem.n, problem.batch), one_row=x.row_stride == 0)
        if x and out.planes == 1
        else None
        for x in (problem.bias, problem.residual)
    ]


def _prepare_packing(
    problem: MatmulProblem, card: Card, target: Operand
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function from an input's tensor to the one that `target` describes."""
    if (source := target.source) is None:
        return lambda tensor: tensor

    rows, columns = _PACK_TILE[::-1] if target.transposed else _PACK_TILE
    width = source.rows if target.transposed else source.columns
    if source.transposed != target.transposed or width < _PACK_TILE[1]:
        rows, columns = _TRANSPOSE_TILE
    steps = zip(source.batch, source.layout.batch_strides, strict=True)
    batch = [size if stride else 1 for size, stride in steps]
    programs = ceil_div(source.rows, rows) * ceil_div(source.columns, columns) * math.prod(batch)
    sizes = tiles.encode(source.rows, source.columns, *batch)
    constants = {"METHOD": method_of(problem), "ROWS": rows, "COLS": columns}
    kernel = Launch(pack_kernel, programs, card, source, target, sizes=sizes, **constants)
    elements, dtype = target.elements, target.layout.dtype

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        packed = tensor.new_empty(elements, dtype=dtype)
        kernel(tensor, packed)
        return packed

    return pack


def _prepare_reduction(
    problem: MatmulProblem, card: Card, partials: Operand, out: Operand
) -> Launch:
    rows, columns = _REDUCE_TILE
    per_plane = ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    return Launch(
        split_k_reduce_kernel,
        per_plane * out.planes * math.prod(problem.batch),
        card,
        *(partials, out, *_addends(problem, out)),
        sizes=tiles.encode(partials.planes, problem.m, problem.n, *problem.batch),
        ACTIVATION=problem.activation if out.planes == 1 else None,
        ROWS=rows,
        COLS=columns,
    )
