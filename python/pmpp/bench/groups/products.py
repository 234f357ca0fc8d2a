"""matmul on the shapes that people have: layers of real models, drawn shapes and odd products."""

import random
from dataclasses import replace
from functools import partial

import torch

import pmpp
from pmpp.bench.groups.matmul import product
from pmpp.bench.groups.seed import SEED
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.layouts import log_uniform
from pmpp.bench.machine import OURS, Machine, short_name
from pmpp.bench.targets import Group, Speed, mean_and_floor

#: N and K.
LAYERS = [
    *[(896, 896), (128, 896), (4864, 896), (896, 4864)],  # Qwen2.5-0.5B
    *[(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192)],  # Llama-3.2-1B
    *[(3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)],  # Qwen2.5-7B
    *[(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)],  # Llama-3-8B
    *[(8192, 5120), (1024, 5120), (25600, 5120), (5120, 25600)],  # Qwen3-32B
    *[(128, 2048), (16, 4096), (4096, 16), (151936, 896)],  # A router, LoRA, an output layer
]
ROWS = (1, 8, 32, 96, 200, 500, 1100, 4000)
HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32


def layer(m: int, n: int, k: int) -> KernelCase:
    case = product(m, n, k, BF16, transposed=True).brief()
    return replace(case, name=f"matmul layer {m}x{n}x{k}", timer="model")


def _drawn_layers(rng: random.Random) -> list[KernelCase]:
    shapes: dict[tuple[int, ...], None] = {}
    while len(shapes) < 100:
        n, k = (64 * log_uniform(rng, 1, 256) for _ in "nk")
        shapes[log_uniform(rng, 1, 8192), n, k] = None
    return [replace(layer(*each), name="matmul drawn {}x{}x{}".format(*each)) for each in shapes]


def _drawn_large(rng: random.Random) -> list[KernelCase]:
    draw = partial(rng.randrange, 256, 16384 + 1, 64)
    return [product(draw(), draw(), draw()).brief() for _ in range(40)]


def _odd(m: int, n: int, k: int, dtype: torch.dtype, batch: int | None = None) -> KernelCase:
    return product(m, n, k, dtype, batch=batch).brief()


def _with_itself(shape: tuple[int, ...], dtype: torch.dtype) -> KernelCase:
    """A dot product, or `x.T @ x`."""

    def operands(machine: Machine) -> list[torch.Tensor]:
        x = machine.random(*shape, dtype=dtype)
        return [x.mul_(len(x) ** -0.5)]

    return KernelCase(
        f"matmul {short_name(dtype)} x.T @ x, {'x'.join(map(str, shape))}",
        operands,
        lambda x, **options: pmpp.matmul(x.t(), x, **options),
        lambda x: x.t() @ x,
    ).brief()


def _few_fp32_rows() -> list[KernelCase]:
    small = [(m, n, k) for n, k in ((256, 1024), (768, 3072), (1024, 1024)) for m in (1, 8, 16)]
    large = [(m, 4096, 4096) for m in (1, 16, 64)]
    linear = [product(*shape, FLOAT, transposed=True).brief() for shape in (*small, *large)]
    return [*linear, *(_odd(*shape, FLOAT) for shape in large)]


def _drawn_odd(rng: random.Random) -> list[KernelCase]:
    draw = partial(log_uniform, rng)

    def one(kind: int, dtype: torch.dtype) -> KernelCase:
        long, (m, n, k) = draw(2**14, 2**21), (draw(1, 32) for _ in "mnk")
        return [
            _with_itself((long,), dtype),
            _with_itself((long, draw(2, 64)), dtype),
            _odd(m, n, long, dtype),
            _odd(long, n, k, dtype),
            _odd(m, long, k, dtype),
            _odd(m, n, k, dtype, batch=draw(2**20, 2**25) // (m * k + k * n + m * n)),
            _odd(draw(32, 768), draw(32, 768), 8 * draw(512, 4096), dtype),
        ][kind]

    return [one(kind, dtype) for kind in range(7) for dtype in (HALF, BF16, FLOAT) * 3]


def _cold(m: int, n: int, k: int) -> KernelCase:
    case = product(m, n, k)
    return replace(case, name=f"{case.name} cold", timer="cold", compiled=False)


def groups(seed: int = SEED) -> list[Group]:
    rng = random.Random(seed)
    return [
        Group(
            "matmul-layers",
            "bf16 x @ W.T for 24 layers of real models at 8 row counts, against cuBLAS",
            [replace(layer(m, n, k), backends=OURS) for n, k in LAYERS for m in ROWS],
            [*mean_and_floor(1.02, 0.88), Speed("geometric mean", 0.92, "eager", "triton")],
        ),
        Group(
            "matmul-drawn",
            "100 bf16 x @ W.T and 40 large fp16 shapes, drawn after the last fit, against cuBLAS",
            [*_drawn_layers(rng), *_drawn_large(random.Random(seed))],
            mean_and_floor(1.02, 0.85),
        ),
        Group(
            "matmul-kernelbot",
            "KernelBot's eight fp16 shapes with cold caches, against cuBLAS",
            [
                *(_cold(side, side, side) for side in (128, 256, 512, 1024, 2048)),
                *(_cold(1024, 1536, 1024), _cold(2048, 3072, 2048), _cold(4096, 5120, 4096)),
            ],
            mean_and_floor(1.0, 0.97),
        ),
        Group(
            "matmul-odd",
            "Dots, thin products, few fp32 rows and batches of tiny matrices, against torch.matmul",
            [
                *(_with_itself((2**20,), FLOAT), _with_itself((2**20,), HALF)),
                *(_with_itself((2**20, 64), FLOAT), _with_itself((2**20, 3), HALF)),
                *(_odd(3, 3, 3, HALF, batch=2**18), _odd(1, 1, 64, FLOAT, batch=2**18)),
                *(_odd(2**22, 3, 3, FLOAT), _odd(528, 192, 11968, HALF)),
                *_few_fp32_rows(),
                *_drawn_odd(rng),
            ],
            [Speed("minimum", 0.6, "eager")],
        ),
    ]


GROUPS = groups()
