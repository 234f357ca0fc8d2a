"""Operands, an fp64 oracle and forced launches for matmul's tests."""

import contextlib
import math

import torch

from pmpp.core.card import card_of
from pmpp.problems.matmul import describe

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
DTYPES = (HALF, BFLOAT, FLOAT)

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


@contextlib.contextmanager
def fp32_precision(setting):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = setting
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def normal(*shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)


def integers(*shape, dtype, device):
    """Small whole numbers, whose sums in fp32 are exact in any order."""
    return torch.randint(-4, 5, shape, device=device).to(dtype)


def oracle(a, b, bias=None, residual=None, activation=None):
    """The result in fp64, with no -0."""
    result = a.double() @ b.double() + (0.0 if bias is None else bias.double())
    return ACTIVATIONS[activation](result) + (0.0 if residual is None else residual.double())


def problem_of(a, b, bias=None, residual=None, *, out=None, activation=None, batch_invariant=True):
    if out is None:
        out = torch.empty((a.to("meta") @ b.to("meta")).shape, dtype=a.dtype, device="meta")
    options = {"activation": activation, "out_dtype": None, "batch_invariant": batch_invariant}
    return describe(out, a, b, bias, residual, **options)


def each_triton_config(a, b, bias=None, residual=None, *, out, change=None, **options):
    """Fills `out` with NaN and runs one config alone, for each in turn; yields the config.

    `change` maps a config to the one that runs in its place.
    """
    from pmpp.triton_ops.matmul import configs, prepare

    problem, card = problem_of(a, b, bias, residual, out=out, **options), card_of(a.device)
    for config in configs.candidates(problem, card):
        config = change(config) if change else config
        out.fill_(math.nan)
        prepare(problem, card, config)(out, a, b, bias, residual)
        yield config
