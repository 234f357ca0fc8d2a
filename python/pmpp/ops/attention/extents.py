"""A mask's extents, for several calls of attention to share.

With a band, the mask must have a row for each query, which `expand` gives it.

The result is laid out as `Extents` in `csrc/kernels/attention/params.cuh`. Along an axis on which
the mask is broadcast, it is scanned once.
"""

import math

import torch
from torch.nn.functional import pad

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, holds, is_one
from pmpp.ops.attention import cuda
from pmpp.ops.attention.formula import in_band
from pmpp.problems.attention import Band, MaskProblem, indices, matrices

NAME = "_mask_extents"
INDEX_DTYPES = (torch.int32, torch.int64)
#: As in `csrc/kernels/attention/`.
_NO_KEY, _GAP = 2**31 - 1, 8192.0


def _distinct(mask: torch.Tensor, seqused_k: torch.Tensor | None, band: Band) -> tuple[int, ...]:
    """The batches, heads and rows in which what the mask shows may differ."""
    axes = zip(mask.shape[:-1], mask.stride(), strict=False)
    sizes = (1, 1, 1, *(1 if is_one(size) or holds(step == 0) else size for size, step in axes))
    return (
        sizes[-3] if seqused_k is None else seqused_k.shape[0],
        sizes[-2],
        mask.shape[-2] if band.has_bound and mask.dim() > 1 else sizes[-1],
    )


def check_windows(name: str, band: dict[str, int]) -> None:
    for side in "window_left", "window_right":
        if band[side] < -1:
            raise ValueError(f"pmpp.{name}: {side} is {band[side]}; it must be -1 or more")


def check(mask: torch.Tensor, seqused_k: torch.Tensor | None, **band: int) -> Result:
    device = common_device(NAME, mask=mask, seqused_k=seqused_k)
    dtypes = torch.bool, torch.float16, torch.bfloat16, torch.float32
    require_dtype(NAME, "mask", mask.dtype, dtypes)
    if not 1 <= mask.dim() <= 4:
        raise ValueError(f"pmpp.{NAME}: mask has {mask.dim()} dimensions; it must have 1 to 4")
    check_windows(NAME, band)
    if seqused_k is not None:
        require_dtype(NAME, "seqused_k", seqused_k.dtype, INDEX_DTYPES)
        batches = mask.shape[0] if mask.dim() == 4 else 1
        if seqused_k.dim() != 1 or not (is_one(batches) or agree(batches, seqused_k.shape[0])):
            raise ValueError(
                f"pmpp.{NAME}: seqused_k has shape {tuple(seqused_k.shape)}; "
                f"it must have one entry for each batch entry of the mask {tuple(mask.shape)}"
            )
    shape = _distinct(mask, seqused_k, Band.of(**band))
    words = 0 if holds(mask.numel() == 0) else cuda.extents_words(*shape)
    return Result((words,), (1,), torch.int32, device)


def _formula(mask: torch.Tensor, seqused_k: torch.Tensor | None, **options: int) -> torch.Tensor:
    band, keys = Band.of(**options), mask.shape[-1]
    batches, heads, rows = _distinct(mask, seqused_k, band)
    mask = mask[(None,) * (4 - mask.dim())][:batches, :heads, :rows]
    at = torch.arange(keys, dtype=torch.int32, device=mask.device)
    used = at.new_full((1,), keys) if seqused_k is None else seqused_k.clamp(0, keys)
    query = torch.arange(rows, device=mask.device)[:, None]
    bias = torch.where(mask, 0.0, -math.inf).float() if mask.dtype == torch.bool else mask.float()
    bias = bias.where(in_band(band, query, at, rows, used.view(-1, 1, 1, 1)), -math.inf)
    threshold = bias.new_full(bias.shape[:3], -math.inf)
    if mask.dtype != torch.bool:
        largest = bias.masked_fill(bias.isnan(), -math.inf).amax(3)
        lower = largest - _GAP
        is_rounded_up = largest.double() - lower.double() < _GAP
        lower = lower.nextafter(threshold).where(is_rounded_up, lower)
        threshold = lower.where(largest.isfinite(), threshold)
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


def _describe(
    out: torch.Tensor, mask: torch.Tensor, seqused_k: torch.Tensor | None, **options: int
) -> MaskProblem:
    band, keys = Band.of(**options), mask.shape[-1]
    shape = _distinct(mask, seqused_k, band)
    strides = matrices(mask, (*shape, keys))
    return MaskProblem(strides, mask.dtype, shape, keys, band, indices(seqused_k))


OP = Op(
    name=NAME,
    tensors="Tensor mask, Tensor? seqused_k=None",
    options="bool is_causal=False, bool lower_right=False, int window_left=-1, int window_right=-1",
    check=check,
    formula=_formula,
    describe=_describe,
    cuda=cuda.plan_scan,
    kernels="attention",
    formula_is_exact=True,
)
