"""The grouped and gated products at the sizes of real models."""

import torch
from torch.nn import functional

import pmpp
from pmpp.bench.kernel_case import KernelCase
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed, mean_and_floor

BF16 = torch.bfloat16
#: The experts, those that a token chooses, N and K.
EXPERTS = [(128, 8, 1536, 2048), (128, 8, 2048, 768), (8, 2, 4096, 14336), (64, 8, 2048, 2048)]
TOKENS = (1, 16, 256, 4096, 16384)
#: N and K.
GATES = [(14336, 4096), (4864, 896), (8192, 2048)]
ROWS = (16, 512, 8192)


def _grouped(tokens: int, experts: int, choices: int, n: int, k: int) -> KernelCase:
    def operands(machine: Machine) -> list[torch.Tensor]:
        scores = machine.random(tokens, experts, dtype=torch.float32)
        chosen = scores.topk(machine.size(choices)).indices.flatten()
        offsets = chosen.bincount(minlength=scores.shape[1]).cumsum(0).int()
        a = machine.values([len(chosen), machine.size(k)], BF16)
        return [a, machine.random(experts, n, k, dtype=BF16).mT, offsets]

    return KernelCase(
        f"grouped_matmul {choices} of {experts} experts, {tokens}x{n}x{k}",
        operands,
        pmpp.grouped_matmul,
        lambda a, b, offsets: functional.grouped_mm(a, b, offs=offsets),
        flops=2 * tokens * choices * n * k,
        timer="cold",
        compiled=False,
    )


def _gated(m: int, n: int, k: int) -> KernelCase:
    def operands(machine: Machine) -> list[torch.Tensor]:
        gate, up = (machine.random(n, k, dtype=BF16).mul_(k**-0.5).T for _ in range(2))
        return [machine.random(m, k, dtype=BF16), gate, up]

    return KernelCase(
        f"gated_matmul {m}x{n}x{k}",
        operands,
        pmpp.gated_matmul,
        lambda a, gate, up: functional.silu(a @ gate) * (a @ up),
        flops=4 * m * n * k,
        timer="cold",
    )


GROUPS = [
    Group(
        "experts-grouped",
        "The experts of real models, bf16, tokens x N x K, against torch's grouped product",
        [_grouped(tokens, *layer) for layer in EXPERTS for tokens in TOKENS],
        [*mean_and_floor(1.2, 0.97), Speed("geometric mean", 1.0, "eager", "triton")],
    ),
    Group(
        "experts-gated",
        "The first half of a gated MLP, bf16, against the better of eager and compiled torch",
        [_gated(m, *layer) for layer in GATES for m in ROWS],
        [*mean_and_floor(1.18, 1.0, "best"), Speed("geometric mean", 1.0, "best", "triton")],
    ),
]
