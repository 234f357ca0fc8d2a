"""sample: a token for each row of logits, which no other row and no global generator affects."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from pmpp.core.call import Call
from pmpp.core.checks import common_device, require_dtype, require_shape, require_tensors
from pmpp.core.op import Op, Result
from pmpp.core.rules import Rules, Shapes, Sharding
from pmpp.core.sizes import holds
from pmpp.core.triton import Triton
from pmpp.ops.sample.formula import formula
from pmpp.problems.sample import describe

Tensor = torch.Tensor

DTYPES = torch.float16, torch.bfloat16, torch.float32
#: As for `torch.multinomial`.
MOST_TOKENS = 1 << 24


def sample(
    logits: Tensor,
    seeds: Tensor,
    steps: Tensor,
    *,
    temperature: float = 1.0,
    backend: str = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """Returns one int64 token for each row, drawn from `softmax(logits / temperature)`.

    A token depends only on its row's logits, seed and step. A logit of `-inf` is never drawn. A row
    with a NaN, or with nothing but `-inf`, gives -1, since raising would have to wait for the GPU.

    Args:
        logits: (rows, vocabulary); fp16, bf16 or fp32, with any strides.
        seeds, steps: (rows,), int64, on the same device. Each pair gives an independent draw, so
            give each sequence a seed, and each of its tokens a step.
        temperature: finite and not negative. With 0, the draw is among the largest logits.
        backend: `"auto"`, `"triton"` or `"torch"`.
        out: written and returned. It may overlap no input.
    """
    packet = torch.ops.pmpp.sample
    try:
        if out is None:
            return packet.default(logits, seeds, steps, temperature=temperature, backend=backend)
        return packet.out(logits, seeds, steps, temperature=temperature, backend=backend, out=out)
    except RuntimeError:
        require_tensors("sample", logits=logits, seeds=seeds, steps=steps, out=out)
        raise


def check(logits: Tensor, seeds: Tensor, steps: Tensor, *, temperature: float) -> Result:
    device = common_device("sample", logits=logits, seeds=seeds, steps=steps)
    require_dtype("sample", "logits", logits.dtype, DTYPES)
    if logits.dim() != 2 or holds(logits.shape[1] < 1) or holds(logits.shape[1] > MOST_TOKENS):
        raise ValueError(
            f"pmpp.sample: logits has shape {tuple(logits.shape)}; "
            f"it must be (rows, vocabulary), with a vocabulary of 1 to {MOST_TOKENS}"
        )
    for name, vector in ("seeds", seeds), ("steps", steps):
        require_dtype("sample", name, vector.dtype, (torch.int64,))
        require_shape("sample", name, vector, logits.shape[:1])
    if not 0 <= temperature <= torch.finfo(torch.float32).max:
        raise ValueError(
            f"pmpp.sample: temperature is {temperature}; it must be 0 or more, and finite in fp32"
        )
    return Result((logits.shape[0],), (1,), torch.int64, device)


def _batch(call: Call, batched: Collection[str], result: Result) -> Tensor:
    tensors = dict(call.present())
    count = tensors[next(iter(batched))].shape[0]
    rows = {
        name: (x if name in batched else x.expand(count, *x.shape)).flatten(0, 1)
        for name, x in tensors.items()
    }
    return call.again(**rows).view(count, *result.shape)


def _shardings(shapes: Shapes, options: Mapping[str, Any]) -> Iterator[Sharding]:
    yield dict.fromkeys(("out", *shapes), 0)


def _triton() -> Triton:
    from pmpp.triton_ops.sample.kernels import prepare

    return Triton(prepare)


OP = Op(
    name="sample",
    tensors="Tensor logits, Tensor seeds, Tensor steps",
    options="float temperature=1.0",
    check=check,
    formula=formula,
    describe=describe,
    triton=_triton,
    rules=Rules(batch=_batch, shardings=_shardings),
)
