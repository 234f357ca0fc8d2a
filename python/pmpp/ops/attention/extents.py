"""A mask's extents, for several calls of attention to share. Only the compiler calls this op.

The result is laid out as `Extents` in `csrc/kernels/attention/params.cuh`. Along an axis on which
the mask is broadcast, it is scanned once.
"""

import math

import torch
from torch.nn.functional import pad

from pmpp.core.checks import require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import holds, is_one
from pmpp.ops.attention import cuda
from pmpp.problems.attention import MaskProblem, matrices

NAME = "_mask_extents"
#: As in `csrc/kernels/attention/`.
_NO_KEY, _GAP = 2**31 - 1, 8192.0


def _distinct(mask: torch.Tensor) -> tuple[int, ...]:
    """The batches, heads and rows in which the mask may differ."""
    axes = zip(mask.shape[:-1], mask.stride(), strict=False)
    return (1, 1, 1, *(1 if is_one(size) or holds(step == 0) else size for size, step in axes))[-3:]


def check(mask: torch.Tensor) -> Result:
    dtypes = torch.bool, torch.float16, torch.bfloat16, torch.float32
    require_dtype(NAME, "mask", mask.dtype, dtypes)
    if not 1 <= mask.dim() <= 4:
        raise ValueError(f"pmpp.{NAME}: mask has {mask.dim()} dimensions; it must have 1 to 4")
    words = 0 if holds(mask.numel() == 0) else cuda.extents_words(*_distinct(mask))
    return Result((words,), (1,), torch.int32, mask.device)


def _formula(mask: torch.Tensor) -> torch.Tensor:
    (batches, heads, rows), keys = _distinct(mask), mask.shape[-1]
    mask = mask[(None,) * (4 - mask.dim())][:batches, :heads, :rows]
    bias = torch.where(mask, 0.0, -math.inf).float() if mask.dtype == torch.bool else mask.float()
    threshold = bias.new_full(bias.shape[:3], -math.inf)
    if mask.dtype != torch.bool:
        largest = bias.masked_fill(bias.isnan(), -math.inf).amax(3)
        lower = largest - _GAP
        is_rounded_up = largest.double() - lower.double() < _GAP
        lower = lower.nextafter(threshold).where(is_rounded_up, lower)
        threshold = lower.where(largest.isfinite(), threshold)
    at = torch.arange(keys, dtype=torch.int32, device=mask.device)
    is_visible = ~(bias <= threshold[..., None])
    low, high = at.where(is_visible, _NO_KEY).amin(3), (at + 1).where(is_visible, 0).amax(3)
    is_interval = (is_visible & (bias == 0)).sum(3) >= high - low
    extents = torch.stack([low, high, threshold.view(torch.int32), is_interval.int()], 3)

    # As `attention_scan` explains, the rows of padded queries do not count for the origin.
    is_penalized = (threshold <= -2 * _GAP) & ~is_interval & (rows > 1)
    is_padding = is_penalized | (high - 1 == low) | ((low == 0) & (high == keys))
    group = cuda.ROWS_PER_ORIGIN
    origins = pad(low.masked_fill(is_padding, _NO_KEY), (0, -rows % group), value=_NO_KEY)
    return torch.cat([extents.flatten(), origins.reshape(-1, group).amin(1)])


def _describe(out: torch.Tensor, mask: torch.Tensor) -> MaskProblem:
    shape, keys = _distinct(mask), mask.shape[-1]
    return MaskProblem(matrices(mask, (*shape, keys)), mask.dtype, shape, keys, is_causal=False)


OP = Op(
    name=NAME,
    tensors="Tensor mask",
    check=check,
    formula=_formula,
    describe=_describe,
    cuda=cuda.plan_scan,
    kernels="attention",
    formula_is_exact=True,
)
