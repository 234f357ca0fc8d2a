"""Attention's kernels against an fp64 oracle."""

import pytest
import torch
from support import assert_same_bits
from support.attention import (
    HAS_GPU,
    additive,
    assert_near_oracle,
    causal,
    length,
    slow,
)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",  # Batches, heads, key heads, queries, keys, and the sizes of keys and values.
    [
        (2, 6, 2, 77, 77, 64, 64),
        (1, 2, 1, 300, 700, 24, 40),
        *slow((1, 1, 1, 1, 1, 64, 64), (1, 2, 1, 1, 2100, 64, 64), (2, 2, 2, 300, 130, 64, 64)),
        *slow((3, 28, 4, 1300, 1300, 128, 128), (40, 12, 12, 197, 197, 64, 64)),
        *slow((2, 142, 2, 3, 9000, 128, 128), (5, 8, 1, 650, 1200, 256, 256)),
        *slow((1, 4, 4, 2, 3000, 192, 128), (9, 20, 20, 600, 600, 128, 128)),
        *slow(
            (2, 8, 1, 700, 700, 512, 512), (1, 8, 2, 1, 3000, 512, 320), (1, 2, 1, 9, 99, 64, 264)
        ),
        *slow((2, 8, 1, 1, 20000, 64, 64)),
        *slow(
            (1, 8, 1, 1, 4096, 64, 64), (8, 32, 8, 1, 1024, 128, 128), (2, 7, 1, 1, 1100, 24, 40)
        ),
        *slow(
            (1, 4, 2, 4, 4000, 256, 256), (1, 8, 2, 1, 4100, 64, 64), (40, 8, 4, 1, 1100, 64, 64)
        ),
    ],
    ids=str,
)
def test_sizes(kernel, sizes, is_causal):
    q, k, v = kernel.inputs(*sizes[:3], *map(length, sizes[3:5]), *sizes[5:])
    found = kernel(q, k, v, is_causal=is_causal)
    assert_near_oracle(found, q, k, v, is_causal=is_causal)
    if kernel.backend == "cuda" or sizes[0] == 2:
        rounded = kernel(q, k, v, is_causal=is_causal, widen=False)[0]
        assert_same_bits(rounded, found[0].to(kernel.dtype))


def _masks(batches, heads, queries, keys, dtype, device):
    def some(*shape):
        return torch.rand(shape, device=device) < 0.6

    at = torch.arange(keys, device=device)
    starts = torch.tensor([keys // 3, 0], device=device).view(batches, 1, 1, 1)
    below = causal(queries, keys, device, keys - queries)
    padded = below & (at >= starts)
    return {
        "padding": at >= starts,
        "padded causal": padded,
        "window": below & ~causal(queries, keys, device, keys - queries - keys // 5),
        "random": some(batches, heads, queries, keys),
        "for each head": some(heads, 1, keys),
        "empty rows": some(queries, 1),
        "nothing": torch.zeros((), dtype=torch.bool, device=device),
        "transposed": some(keys, queries).T,
        "unaligned": some(batches, 1, queries, keys + 3)[..., 3:],
        "infinities": additive(padded, dtype),
        "lowest": additive(padded | (at == keys - 1), dtype, torch.finfo(dtype).min),
        "bias": torch.randn(1, heads, queries, keys, device=device).to(dtype),
        "fp32 bias": torch.randn(queries, keys, device=device) * 3 + additive(below, torch.float32),
    }


@pytest.mark.parametrize("sizes", [(16, 500), *slow((1, 1500), (300, 700))], ids=str)
@pytest.mark.parametrize(
    "name", [*_masks(2, 1, 1, 1, torch.float32, "cpu")][:: 1 if HAS_GPU else 3]
)
def test_masks(kernel, name, sizes):
    heads, (queries, keys) = 16 if HAS_GPU else 1, map(length, sizes)
    q, k, v = kernel.inputs(2, heads, -(-heads // 2), queries, keys, 64)
    mask = _masks(2, heads, queries, keys, kernel.dtype, kernel.device)[name]
    assert_near_oracle(kernel(q, k, v, mask), q, k, v, mask)
    if name in ("padding", "bias"):
        assert_near_oracle(kernel(q, k, v, mask, is_causal=True), q, k, v, mask, is_causal=True)


@pytest.mark.parametrize("sizes", [(2, 500), *slow((1, 1500), (300, 700))], ids=str)
def test_extents_from_an_earlier_scan_change_no_bit(kernel, sizes):
    queries, keys = map(length, sizes)
    q, k, v = kernel.inputs(2, 4, 2, queries, keys, 64)
    masks = _masks(2, 4, queries, keys, kernel.dtype, kernel.device)
    masks["expanded"] = masks["padding"].expand(2, 4, queries, keys)
    del masks["nothing"], masks["empty rows"]  # These have no entry for each key.
    for mask in masks.values() if HAS_GPU else [masks["expanded"]]:
        extents = torch.ops.pmpp._mask_extents(mask, backend="torch")
        assert_same_bits(torch.ops.pmpp._mask_extents(mask, backend=kernel.backend), extents)
        assert_same_bits(kernel(q, k, v, mask, extents=extents)[0], kernel(q, k, v, mask)[0])


def test_a_row_of_the_lowest_value_weighs_its_keys_evenly(kernel):
    q, k, v = kernel.inputs(1, 1, 1, 2, length(700), 64)
    mask = torch.full((2, k.shape[2]), torch.finfo(torch.float32).min, device=kernel.device)
    expected = v.float().mean(2, keepdim=True).expand(1, 1, 2, 64)
    torch.testing.assert_close(kernel(q, k, v, mask)[0], expected)


LAYOUTS = {
    "heads inside rows": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "rows outermost": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "transposed": lambda x: x.mT.contiguous().mT,
    "part of a wider row": lambda x: torch.cat([x, x, x], 3)[..., 64:128],
    "unaligned": lambda x: torch.cat([x[..., :1], x], 3)[..., 1:],
    "broadcast": lambda x: x[:1, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS if HAS_GPU else ["transposed"])
def test_strides_change_no_bit(kernel, layout):
    inputs = [*map(LAYOUTS[layout], kernel.inputs(2, 4, 2, length(70), length(150), 64))]
    assert_same_bits(kernel(*inputs)[0], kernel(*(x.contiguous() for x in inputs))[0])


@pytest.mark.parametrize("scale", [1e4, *slow(1e-42, 1e-3)])
def test_any_scale(kernel, scale):
    # Whole numbers have exact scores, which no scale can make ill-conditioned.
    q, k, v = (x.round() for x in kernel.inputs(1, 1, 1, length(200), length(200), 64))
    result = kernel(q, k, v, scale=scale, is_causal=True)[0]
    expected = torch.ops.pmpp._attention(q, k, v, scale=scale, is_causal=True, backend="torch")[0]
    torch.testing.assert_close(result, expected.float(), rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_nan_stays_in_its_row(kernel):
    q, k, v = kernel.inputs(1, 2, 1, 5, length(700), 64)
    q[0, 1, 3, 7] = torch.nan
    assert kernel(q, k, v)[0].isnan().all(3).nonzero().tolist() == [[0, 1, 3]]
    assert kernel(q, k, v)[0].isnan().sum() == 64


_TWO = torch.tensor([0, 3])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(1, 2, 3, 8).double()}, TypeError, "q has dtype torch.float64"),
        ({"v": torch.ones(1, 2, 5, 8).half()}, TypeError, "v has dtype torch.float16"),
        ({"q": torch.ones(1, 3, 3, 8)}, ValueError, r"have shapes \(1, 3, 3, 8\)"),
        ({"v": torch.ones(1, 2, 4, 8)}, ValueError, r"and \(1, 2, 4, 8\)"),
        ({"v": torch.ones(1, 2, 5, 12)}, ValueError, "multiples of 8 up to 512"),
        ({"mask": torch.ones(3, 4)}, ValueError, r"mask has shape \(3, 4\)"),
        ({"mask": torch.ones(3, 5).int()}, TypeError, "mask has dtype torch.int32"),
        ({"extents": torch.ones(5).int()}, ValueError, "extents must be"),
        ({"mask": torch.ones(3, 5), "extents": torch.ones(5).int()}, ValueError, "extents must be"),
        ({"mask": torch.ones(1), "extents": torch.ones(5).int()}, ValueError, "extents must be"),
        ({"mask": torch.ones(5), "extents": torch.ones(5)}, ValueError, "extents must be"),
        (
            {"mask": torch.ones(5), "extents": torch.ones(5).int(), "window_left": 1},
            ValueError,
            "extents must be",
        ),
        ({"scale": -1.0}, ValueError, "scale is -1.0"),
        ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
        ({"window_left": -2}, ValueError, "window_left is -2"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks has shape \(3,\); it must be \(2,\)"),
        ({"seqused_k": torch.ones(1)}, TypeError, "seqused_k has dtype torch.float32"),
        ({"seqused_k": _TWO}, ValueError, r"seqused_k has shape \(2,\); it must be \(1,\)"),
        ({"positions": _TWO}, ValueError, r"positions has shape \(2,\); it must be \(1, 3\)"),
        ({"cu_seqlens_k": _TWO}, ValueError, "cu_seqlens_k needs cu_seqlens_q"),
        ({"cu_seqlens_q": _TWO}, ValueError, "cu_seqlens_q needs cu_seqlens_k or block_table"),
        ({"cu_seqlens_q": _TWO, "cu_seqlens_k": _TWO[:1]}, ValueError, "cu_seqlens_k has shape"),
        ({"block_table": _TWO[None]}, ValueError, "block_table needs cu_seqlens_k or seqused_k"),
        ({"block_table": _TWO, "seqused_k": _TWO[:1]}, ValueError, "block_table has shape"),
        ({"block_table": _TWO[None], "mask": torch.ones(5)}, ValueError, "mask cannot come with"),
    ],
)
def test_bad_input(change, error, message):
    keys = torch.ones(1, 2, 5, 8)
    arguments = {"q": torch.ones(1, 2, 3, 8), "k": keys, "v": keys, "scale": 1.0, **change}
    with pytest.raises(error, match=message):
        torch.ops.pmpp._attention(**arguments)
