"""A mask's extents, for several calls of attention to share.

With a band, the mask must have a row for each query, which `expand` gives it.

The result is laid out as `Extents` in `csrc/kernels/attention/params.cuh`, and `scan.cuh` and
`sequences.cuh` there give the reasons for its rules. Along an axis on which the mask is broadcast,
it is scanned once.
"""

import math

import torch
from torch.nn.functional import pad

from pmpp.core.checks import common_device, require_dtype
from pmpp.core.op import Op, Result
from pmpp.core.sizes import agree, holds, is_one
from pmpp.core.triton import Triton
from pmpp.ops.attention import cuda
from pmpp.ops.attention.formula import in_band
from pmpp.problems.attention import Band, MaskProblem, extents_words, indices, matrices

NAME = "_mask_extents"
INDEX_DTYPES = (torch.int32, torch.int64)
#: As in `csrc/kernels/attention/`.
_NO_KEY, _GAP, _SLOPE_MARGIN, _SLOPE_GAP = 2**31 - 1, 8192.0, 1024.0, 2.0**24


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
    words = 0 if holds(mask.numel() == 0) else extents_words(shape, mask.shape[-1])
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
    largest = bias.masked_fill(bias.isnan(), -math.inf).amax(3)
    threshold = _threshold(bias, largest, mask.dtype)
    is_visible = ~(bias <= threshold[..., None])
    low, high = at.where(is_visible, _NO_KEY).amin(3), (at + 1).where(is_visible, 0).amax(3)
    visible, neutral = is_visible.sum(3), (is_visible & (bias == 0)).sum(3)
    is_interval = neutral >= high - low
    extents = torch.stack([low, high, threshold.view(torch.int32), is_interval.int()], 3)

    is_wide = (visible > 1) & ((visible == keys) | (largest <= -_GAP)) & (rows > 1)
    is_real = (visible > 1) & ~is_wide
    has_gaps = (is_real & (visible < high - low)).any(2, keepdim=True)
    is_seen = (is_visible & is_real[..., None]).any(2) | ~has_gaps
    seen_before = is_seen.cumsum(2) - is_seen.int()
    places = seen_before.where(is_seen, keys - 1 - (at - seen_before))
    key_lists = places.argsort(2)
    count = is_seen.sum(2, keepdim=True)
    has_holes = key_lists.gather(2, count - 1) - key_lists[..., :1] >= count
    places = places.where(has_holes, at)

    drops_keys = (pad(low, (0, 1))[..., 1:] == 1) & (pad(low, (0, 2), value=2)[..., 2:] == 2)
    first = _first_rows(is_real | (is_wide & is_interval & drops_keys) | (rows == 1), low, high)
    new_low = places.gather(2, low.clamp(max=keys - 1).long()).where(low < high, low)
    new_high = (places.gather(2, (high - 1).clamp(min=0).long()) + 1).where(low < high, high)
    origin = new_low.gather(2, first.clamp(min=0)).where(first >= 0, 0)
    low, high = (
        x.where(~(is_wide & has_holes), end) for x, end in ((new_low, 0), (new_high, keys))
    )
    bits = (neutral >= high - low) + 2 * has_holes + 4 * first.clamp(min=0)
    spans = torch.stack([low, high, origin.where(origin != _NO_KEY, 0), bits], 3)
    return torch.cat([each.flatten().int() for each in (extents, spans, key_lists)])


def _threshold(bias: torch.Tensor, largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For each row, the value at or below which it hides a key."""
    nothing = torch.full_like(largest, -math.inf)
    if dtype == torch.bool:
        return nothing

    def below(gap: float) -> torch.Tensor:
        lower = largest - gap
        is_rounded_up = largest.double() - lower.double() < gap
        return lower.nextafter(nothing).where(is_rounded_up, lower)

    near, far = below(_GAP), below(_SLOPE_GAP)
    if dtype == torch.float16:
        far = far.clamp(min=torch.finfo(dtype).min).minimum(near)
    least = bias.where(bias > near[..., None], math.inf).amin(3)
    slopes = largest - least > _GAP - _SLOPE_MARGIN
    return far.where(slopes, near).where(largest.isfinite(), nothing)


def _first_rows(is_real: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """For each row, the first real row of its sequence; -1 in a matrix that has none."""
    row = torch.arange(low.shape[2], device=low.device)
    before = pad(row.where(is_real, -1).cummax(2).values, (1, -1), value=-1)
    last_low, last_high = (x.gather(2, before.clamp(min=0)) for x in (low, high))
    starts = is_real & ((before < 0) | (low >= last_high) | (high <= last_low))
    first_real = is_real.int().argmax(2, keepdim=True).where(is_real.any(2, keepdim=True), -1)
    return row.where(starts, first_real).cummax(2).values


def _describe(
    out: torch.Tensor, mask: torch.Tensor, seqused_k: torch.Tensor | None, **options: int
) -> MaskProblem:
    band, keys = Band.of(**options), mask.shape[-1]
    shape = _distinct(mask, seqused_k, band)
    strides = matrices(mask, (*shape, keys))
    return MaskProblem(strides, mask.dtype, shape, keys, band, indices(seqused_k))


def _triton() -> Triton:
    from pmpp.triton_ops.attention.launch import prepare_scan

    return Triton(prepare_scan)


OP = Op(
    name=NAME,
    tensors="Tensor mask, Tensor? seqused_k=None",
    options="bool is_causal=False, bool lower_right=False, int window_left=-1, int window_right=-1",
    check=check,
    formula=_formula,
    describe=_describe,
    cuda=cuda.plan_scan,
    kernels="attention",
    triton=_triton,
    formula_is_exact=True,
    prefers_triton=lambda card: card.arch != cuda.ARCH,
)
