"""matmul against cuBLAS, which is what eager torch calls. Shapes are M×N×K."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

import pmpp
from pmpp.bench.kernel_case import Function, KernelCase
from pmpp.bench.machine import Machine, short_name
from pmpp.bench.targets import Group, Memory, Speed
from pmpp.core.geometry import round_up

_LARGE = [(2048, 3072, 2048), (4096, 5120, 4096), (8192, 8192, 8192)]


def product(
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype = torch.float16,
    *,
    transposed: bool = False,
    batch: int | None = None,
) -> KernelCase:
    lead = (batch,) if batch else ()

    def operands(machine: Machine) -> list[torch.Tensor]:
        a = machine.random(*lead, m, k, dtype=dtype)
        b = machine.random(*lead, *((n, k) if transposed else (k, n)), dtype=dtype)
        # Results of unit size keep a bias or a residual visible to the check.
        b *= a.shape[-1] ** -0.5
        return [a, b.mT if transposed else b]

    name = f"matmul {short_name(dtype)} {m}x{n}x{k}"
    name += " b.T" * transposed + f" batch of {batch}" * bool(batch)
    flops = 2 * m * n * k * (batch or 1)
    # Compiled torch calls cuBLAS as well, unless it pads or fuses.
    return KernelCase(
        name, operands, pmpp.matmul, operator.matmul, flops=flops, scale=1, compiled=False
    )


def of_shapes(shapes: Iterable[tuple[int, int, int]]) -> Group:
    """The user's own shapes, which have no target."""
    return Group(
        "matmul-shapes",
        "fp16, from --shape",
        [replace(product(*shape), compiled=True) for shape in shapes],
        [],
    )


def bytes_to_measure(m: int, n: int, k: int) -> int:
    """Counts the operands twice, two results, and three temporaries that compare those."""
    return 2 * (2 * (m + n) * k + 5 * m * n)


def _unaligned(m: int, n: int, k: int, *, transposed: bool = False) -> KernelCase:
    padded_copy = 2 * (round_up(m, 64) + round_up(n, 64)) * round_up(k, 64)
    return replace(
        product(m, n, k, transposed=transposed), allowed_bytes=padded_copy, compiled=True
    )


def _fused(name: str, ours: Function, expression: Function, *, residual: bool) -> KernelCase:
    m, n, k = 8192, 4096, 1024
    plain = product(m, n, k, torch.bfloat16)
    shapes = [(n,), (m, n)] if residual else [(n,)]

    def operands(machine: Machine) -> list[torch.Tensor]:
        terms = [machine.random(*shape, dtype=torch.bfloat16) for shape in shapes]
        return [*plain.operands(machine), *terms]

    return KernelCase(f"{plain.name} {name}", operands, ours, expression, flops=plain.flops)


def _split_k(m: int, n: int, k: int) -> KernelCase:
    plain = product(m, n, k)
    return replace(
        plain,
        name=f"{plain.name} split K",
        ours=partial(pmpp.matmul, batch_invariant=False),
        # An fp32 partial sum for every 256 of K.
        allowed_bytes=4 * m * n * (k // 256),
    )


_MEMORY = Memory("out and, where needed, one copy or the partial sums")

GROUPS = [
    Group(
        "matmul-large",
        "Large 16-bit products, a batch, and a long K that may be split, against cuBLAS",
        [
            *(
                product(*shape, dtype, transposed=transposed)
                for shape in _LARGE
                for dtype in (torch.float16, torch.bfloat16)
                for transposed in (False, True)
            ),
            product(1024, 1024, 128, torch.bfloat16, batch=64),
            _split_k(256, 256, 65536),
        ],
        [Speed("minimum", 1.0, "eager"), Speed("geometric mean", 0.88, "eager", "triton"), _MEMORY],
    ),
    Group(
        "matmul-unaligned",
        "Sizes that are no multiple of 8, against cuBLAS and compiled torch",
        [
            _unaligned(4096, 50257, 768),
            _unaligned(4096, 50257, 768, transposed=True),
            _unaligned(4096, 768, 50257),
            _unaligned(4095, 4095, 4095),
            _unaligned(4096, 4096, 4100),
            _unaligned(3000, 50257, 768, transposed=True),
            _unaligned(5000, 50257, 768),
            _unaligned(3000, 768, 50257),
            _unaligned(5000, 4095, 4095),
            _unaligned(3000, 4096, 4100),
        ],
        [Speed("geometric mean", 4, "eager"), Speed("geometric mean", 1.05, "compiled"), _MEMORY],
    ),
    Group(
        "matmul-epilogue",
        "Fused epilogues, against addmm and a second op, eager and compiled",
        [
            _fused(
                "bias, GELU",
                partial(pmpp.matmul, activation="gelu"),
                lambda a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b)),
                residual=False,
            ),
            _fused(
                "bias, residual",
                pmpp.matmul,
                lambda a, b, bias, residual: torch.addmm(bias, a, b) + residual,
                residual=True,
            ),
        ],
        [Speed("minimum", 1.3, "best"), _MEMORY],
    ),
    Group(
        "matmul-fp32",
        "True fp32, against cuBLAS",
        # Twice the operands' size, of which their bf16x3 splits take three quarters.
        [replace(product(4096, 4096, 4096, torch.float32), allowed_bytes=2 * 2 * 4 * 4096**2)],
        [Speed("minimum", 1.5, "eager"), _MEMORY],
    ),
]
