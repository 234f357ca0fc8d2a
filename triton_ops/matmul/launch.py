"""Turns a problem into launches: any packing passes, the product, and the sum of its spans."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.problems.matmul import RADIX, MatmulProblem, Matrices
from pmpp.triton_ops.matmul import tiles
from pmpp.triton_ops.matmul.configs import (
    Config,
    bf16x3_block_k,
    choose,
    levels_of,
    method_of,
    tile_count,
)
from pmpp.triton_ops.matmul.epilogue import split_k_reduce_kernel
from pmpp.triton_ops.matmul.kernel import matmul_kernel
from pmpp.triton_ops.matmul.operands import Operand
from pmpp.triton_ops.matmul.pack import pack_kernel

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
#: Packing costs a launch and a pass over the operand, so it needs this many multiply-adds in all,
#: and this many uses of each element.
_PACK_MIN_WORK, _PACK_MIN_REUSE = 2**26, 65
#: Tiles of the two memory-bound kernels: large enough to keep loads in flight, yet many.
_PACK_TILE, _TRANSPOSE_TILE, _FINISH_TILE = (8, 256), (64, 64), (8, 64)
#: A store element by element needs an address for each, so wider pieces would spill.
SCALAR_STORE_N = 32


class Launch:
    """A kernel with all its arguments bound but the leading ones, which are its tensors."""

    def __init__(self, kernel: Any, programs: int, card: Card, **arguments: Any) -> None:
        dependent = card.arch >= 90 and not tiles.INTERPRETED.value
        arguments["PDL"] = dependent
        self._rest = [arguments.pop(name) for name in kernel.arg_names if name in arguments]
        self._options = {**arguments, "launch_pdl": dependent, "enable_fp_fusion": False}
        self._kernel, self._grid = kernel, (programs, 1, 1)
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *bases: object) -> None:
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
    a, b = sources_of(problem)
    a = packed_if_needed(problem, card, a, reuse=problem.n, k_runs_down=False)
    b = packed_if_needed(problem, card, b, reuse=problem.m, k_runs_down=True)
    has_vectors = a.has_vectors and b.has_vectors
    default, slice_k = choose(problem, card, vectorized=has_vectors or takes_tma(card, a, b))
    if method_of(problem) == "half" and not has_vectors:
        default = replace(default, tma=True)  # Pointers beat TMA only if they load vectors.
    return Setup(
        a, b, Operand.of(problem.out, problem.m, problem.n, problem.batch), default, slice_k
    )


def prepare(
    problem: MatmulProblem, card: Card, config: Config | None = None
) -> Callable[..., None]:
    """Returns `launch(out, a, b, bias, residual, **options)`. `config` forces the tile."""
    if problem.a.dtype not in _DTYPES:
        raise TypeError(
            f"pmpp.matmul: a has dtype {problem.a.dtype}; the Triton back end supports "
            f"{', '.join(map(str, _DTYPES))}"
        )
    block_k = bf16x3_block_k(card)
    if config and method_of(problem) == "bf16x3" and config.block_k != block_k:
        raise ValueError(f"pmpp.matmul: fp32 needs block_k={block_k}, not {config.block_k}")

    sources, (a, b, out, default, slice_k) = sources_of(problem), setup_for(problem, card)
    pack_a = prepare_packing(problem, card, sources[0], a)
    pack_b = prepare_packing(problem, card, sources[1], b)
    config = config or default
    splits = ceil_div(problem.k, slice_k)
    if splits <= 1:
        multiply = _prepare_product(problem, card, config, a, b, out, slice_k=max(problem.k, 1))
    else:
        partials = out.scratch(torch.float32, splits, transposed=False)
        product = _prepare_product(_plain(problem), card, config, a, b, partials, slice_k)
        multiply = _through(partials, product, _prepare_finish(problem, card, partials, out))

    def launch(
        out: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
        **options: object,
    ) -> None:
        multiply(pack_a(a), pack_b(b), out, bias, residual)

    return launch


def takes_tma(card: Card, *operands: Operand) -> bool:
    return all(operand.fits_tma(card) for operand in operands)


def sources_of(problem: MatmulProblem) -> tuple[Operand, Operand]:
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    return Operand.of(problem.a, m, k, batch), Operand.of(problem.b, k, n, batch)


def packed_if_needed(
    problem: MatmulProblem, card: Card, source: Operand, reuse: int, k_runs_down: bool
) -> Operand:
    """`source`, or the packed copy that the product reads in its place."""
    method = method_of(problem)
    work = problem.m * problem.n * problem.k * math.prod(problem.batch)
    is_slow = not (source.has_vectors or takes_tma(card, source))
    if method == "bf16x3":
        return source.scratch(torch.bfloat16, 3, source.transposed)
    if method == "tf32":
        # Tensor cores read 32-bit operands only along K.
        return source.scratch(torch.float32, 1, transposed=k_runs_down)
    if method == "half" and is_slow and work >= _PACK_MIN_WORK and reuse >= _PACK_MIN_REUSE:
        return source.scratch(source.layout.dtype, 1, source.transposed)
    return source


def prepare_packing(
    problem: MatmulProblem, card: Card, source: Operand, target: Operand
) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function from `source`'s tensor to `target`'s."""
    if target == source:
        return lambda tensor: tensor

    rows, columns = _PACK_TILE[::-1] if target.transposed else _PACK_TILE
    width = source.rows if target.transposed else source.columns
    if source.transposed != target.transposed or width < _PACK_TILE[1]:
        rows, columns = _TRANSPOSE_TILE
    steps = zip(source.batch, source.layout.batch_strides, strict=True)
    batch = [size if stride else 1 for size, stride in steps]
    kernel = Launch(
        pack_kernel,
        ceil_div(source.rows, rows) * ceil_div(source.columns, columns) * math.prod(batch),
        card,
        source_strides=source.strides(),
        target_strides=target.strides(),
        sizes=tiles.encode(source.rows, source.columns, *batch),
        SOURCE=source.access(),
        TARGET=target.access(),
        METHOD=method_of(problem),
        ROWS=rows,
        COLUMNS=columns,
        INT64=source.needs_int64 or target.needs_int64,
    )
    elements, dtype = target.elements, target.layout.dtype

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        packed = tensor.new_empty(elements, dtype=dtype)
        kernel(tensor, packed)
        return packed

    return pack


def epilogue_arguments(problem: MatmulProblem, *others: Operand) -> dict[str, Any]:
    """What `epilogue` needs beside `out`. `others` are the kernel's remaining tensors."""
    arguments: dict[str, Any] = {"ACTIVATION": problem.activation}
    operands = list(others)
    addends: dict[str, Matrices | None] = {"bias": problem.bias, "residual": problem.residual}
    for name, layout in addends.items():
        strides, access = None, 0
        if layout is not None:
            operands.append(addend := Operand.of(layout, problem.m, problem.n, problem.batch))
            strides = addend.strides()
            access = addend.access() | (0 if layout.row_stride else tiles.ONE_ROW.value)
        arguments |= {f"{name}_strides": strides, name.upper(): access}
    return arguments | {"INT64": any(operand.needs_int64 for operand in operands)}


def _prepare_product(
    problem: MatmulProblem,
    card: Card,
    config: Config,
    a: Operand,
    b: Operand,
    out: Operand,
    slice_k: int,
) -> Callable[..., None]:
    """Each plane of `out` gets the product over `slice_k` of K."""
    loads = config.tma and takes_tma(card, a, b)
    stores = loads and out.fits_tma(card) and out.has_vectors
    side_n = config.block_n // 3 if config.block_n % 3 == 0 else 0
    main_n = config.block_n - side_n
    store_n = min(config.store_n, side_n or main_n, main_n if out.has_vectors else SCALAR_STORE_N)
    num_tiles = tile_count(problem, config) * out.planes
    programs = min(num_tiles, card.num_sms * config.residents)
    blocks, levels = ceil_div(slice_k, config.block_k), levels_of(slice_k, problem.chunk)
    kernel = Launch(
        matmul_kernel,
        programs,
        card,
        a_strides=a.strides(loads),
        b_strides=b.strides(loads),
        out_strides=out.strides(stores),
        sizes=tiles.encode(
            problem.m, problem.n, problem.k, out.planes, blocks, num_tiles, *problem.batch
        ),
        A=a.access(loads, config.loads),
        B=b.access(loads, config.loads),
        OUT=out.access(stores, config.stores),
        METHOD=method_of(problem),
        BLOCK_M=config.block_m,
        MAIN_N=main_n,
        SIDE_N=side_n,
        BLOCK_K=config.block_k,
        STORE_N=store_n,
        GROUP_M=config.group_m,
        # Overlapping keeps two tiles' addresses live, which only descriptors make cheap.
        FLATTEN=config.overlap and loads and out.planes == 1 and not levels,
        SPLIT_K=out.planes > 1,
        CHUNK=problem.chunk if levels else 0,
        LEVELS=levels,
        ZERO_SIGN=problem.a.dtype != torch.float16,  # fp16 products cannot underflow fp32.
        num_warps=config.warps,
        num_stages=config.stages,
        **epilogue_arguments(problem, a, b, out),
    )
    a_base = a.base(loads, config.block_m, config.block_k)
    b_base = b.base(loads, config.block_k, main_n)
    side_base = b.base(loads, config.block_k, side_n) if side_n else lambda tensor: None
    out_base = out.base(stores, config.block_m, store_n)

    def product(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, *addends: object) -> None:
        kernel(a_base(a), b_base(b), side_base(b), out_base(out), *addends)

    return product


def _prepare_finish(
    problem: MatmulProblem, card: Card, partials: Operand, out: Operand
) -> Callable[..., None]:
    """Returns `finish(sums, out, bias, residual)`, with a launch for each level of the tree."""
    if partials.planes <= RADIX:
        return _prepare_level(problem, card, partials, out)
    fewer = out.scratch(torch.float32, ceil_div(partials.planes, RADIX), transposed=False)
    level = _prepare_level(_plain(problem), card, partials, fewer)
    return _through(fewer, level, _prepare_finish(problem, card, fewer, out))


def _through(
    partials: Operand, first: Callable[..., None], finish: Callable[..., None]
) -> Callable[..., None]:
    """Joins two launches by scratch. Each takes its inputs, then `out`, `bias` and `residual`."""
    elements = partials.elements

    def both(*tensors: Any) -> None:
        sums = tensors[0].new_empty(elements, dtype=torch.float32)
        first(*tensors[:-3], sums, None, None)
        finish(sums, *tensors[-3:])

    return both


def _plain(problem: MatmulProblem) -> MatmulProblem:
    return replace(problem, bias=None, residual=None, activation=None)


def _prepare_level(problem: MatmulProblem, card: Card, partials: Operand, out: Operand) -> Launch:
    rows, columns = _FINISH_TILE
    per_plane = ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    return Launch(
        split_k_reduce_kernel,
        per_plane * out.planes * math.prod(problem.batch),
        card,
        partial_strides=partials.strides(),
        out_strides=out.strides(),
        sizes=tiles.encode(problem.m, problem.n, partials.planes, *problem.batch),
        PARTIALS=partials.access(),
        OUT=out.access(),
        ROWS=rows,
        COLUMNS=columns,
        **epilogue_arguments(problem, partials, out),
    )
