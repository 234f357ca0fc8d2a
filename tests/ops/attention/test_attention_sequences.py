"""Packed, paged, windowed and holed sequences: each has the bits that it has alone.

Whatever a sequence does not own is NaN, or belongs to another sequence.
"""

import itertools

import pytest
import torch
from support import assert_same_bits
from support.attention import HAS_GPU, additive, assert_near_oracle, band, causal, length, slow

HEADS, KEY_HEADS = (12, 2) if HAS_GPU else (2, 1)
CAUSAL = {"is_causal": True, "lower_right": True}


@pytest.fixture(params=[64, 128, 256, 512] if HAS_GPU else [16])
def draw(request, kernel):
    """Gives the inputs of one sequence, from its numbers of queries and keys."""
    if kernel.backend == "triton" and request.param > 64:
        pytest.skip("compiling takes long, and the size of a head changes only the tiles")
    return lambda queries, keys: kernel.inputs(1, HEADS, KEY_HEADS, queries, keys, request.param)


def _ints(kernel, values):
    return torch.tensor(values, dtype=torch.int32, device=kernel.device)


def _cumulative(kernel, sizes):
    return _ints(kernel, [0, *itertools.accumulate(sizes)])


def _spread(x, places, total):
    """The tokens of `x` at `places` of a longer row, with NaN at the others."""
    row = x.new_full((*x.shape[:2], total, x.shape[3]), torch.nan)
    row[:, :, places] = x
    return row


def _joined(sequences):
    return [torch.cat(each, 2) for each in zip(*sequences, strict=True)]


@pytest.mark.parametrize(
    "sides", [(70, 0, True), *slow((-1, 0, True), (600, 33, False), (0, -1, True))], ids=str
)
@pytest.mark.parametrize("sizes", [(90, 600), *slow((1, 1500), (700, 300), (1200, 1200))], ids=str)
def test_band_sinks_and_soft_cap(kernel, draw, sizes, sides):
    (queries, keys), (left, right, lower_right) = map(length, sizes), sides
    q, k, v = draw(queries, keys)
    mask = band(queries, keys, kernel.device, left, right, lower_right)
    options = {"window_left": left, "window_right": right, "lower_right": lower_right}
    assert_near_oracle(kernel(q, k, v, **options), q, k, v, mask)
    more = {"sinks": torch.randn(HEADS, device=kernel.device) * 4, "softcap": 1.5}
    bias = torch.randn(queries, keys, device=kernel.device)
    found = kernel(q, k, v, bias, **options, **more)
    assert_near_oracle(found, q, k, v, bias + additive(mask, bias.dtype), **more)


@pytest.mark.parametrize("form", ["lengths", "mask", *slow("two rows", "additive mask")])
@pytest.mark.parametrize("is_causal", [True, *slow(False)])
def test_packed_rows(kernel, draw, form, is_causal):
    sizes = [length(size) for size in (600, 1, 0, 37, 130)]
    if HAS_GPU:
        sizes += [2, 1, 1, 764]
    sequences = [draw(size, size) for size in sizes if size]
    alone = torch.cat([kernel(*each, is_causal=is_causal)[0] for each in sequences], 2)
    total, inputs = sum(sizes), _joined(sequences)
    if "mask" in form:
        mask = torch.block_diag(*(torch.ones(size, size) for size in sizes)).to(kernel.device) > 0
        mask = mask.tril() if is_causal else mask
        found = kernel(*inputs, mask if form == "mask" else additive(mask, kernel.dtype, -1e4))[0]
        return assert_same_bits(found, alone)
    starts = _cumulative(kernel, sizes + [0] * total)
    if form == "two rows":
        inputs = [torch.cat(x.chunk(2, 2)) for x in inputs]
    else:
        inputs, starts = [_spread(x, slice(total), total + 5) for x in inputs], starts.long()
    found = kernel(*inputs, cu_seqlens_q=starts, cu_seqlens_k=starts, is_causal=is_causal)[0]
    found = torch.cat(found.split(1), 2)
    assert_same_bits(found[:, :, :total], alone)
    assert not found[:, :, total:].any()


def _pages(kernel, sequences, page_size, heads_first):
    """Keys and values in shuffled pages, and the block table."""
    counts = [-(-k.shape[2] // page_size) for _, k, _ in sequences]
    order = torch.randperm(sum(counts) + 3, device=kernel.device)
    owned = order[:-3].split(counts)
    table = torch.nn.utils.rnn.pad_sequence(owned, batch_first=True, padding_value=-1)
    slots = table[..., None] * page_size + torch.arange(page_size, device=kernel.device)
    slots = [row.flatten()[: x[1].shape[2]] for row, x in zip(slots, sequences, strict=True)]
    caches = []
    for x in _joined(sequences)[1:]:
        cache = _spread(x, torch.cat(slots), len(order) * page_size)[0]
        cache = cache.unflatten(1, (-1, page_size)).permute(1, 2, 0, 3).contiguous().transpose(1, 2)
        caches.append(cache.contiguous() if heads_first else cache)
    return *caches, table


@pytest.mark.parametrize(
    "layout", [(16, False), *slow((256, False), (200, True), (1, False))], ids=str
)
@pytest.mark.parametrize("step", ["mixed", *slow("decode", "packed decode", "one list")])
def test_paged_cache(kernel, draw, layout, step):
    sizes = [(1, 600), (130, 130), (1, 1), (70, 300)] + [(1, 2500), (300, 1100)] * HAS_GPU
    sizes = [(1 if "decode" in step else length(m), length(n)) for m, n in sizes]
    sequences = [draw(*each) for each in sizes]
    alone = torch.cat([kernel(*each, **CAUSAL)[0] for each in sequences], 2)
    (queries, keys), q = zip(*sizes, strict=True), _joined(sequences)[0]
    k, v, table = _pages(kernel, sequences, *layout)
    options = {"block_table": table.int(), "seqused_k": _ints(kernel, keys), **CAUSAL}
    if step == "one list":
        starts = _cumulative(kernel, [table.shape[1] * layout[0]] * len(keys))
        options |= {"block_table": table.flatten(), "cu_seqlens_k": starts}
    if step == "decode":
        found = kernel(q.transpose(0, 2), k, v, **options)[0].transpose(0, 2)
    else:
        found = kernel(q, k, v, cu_seqlens_q=_cumulative(kernel, queries), **options)[0]
    assert_same_bits(found, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 256])
def test_pages_past_two_billion_elements(kernel, page_size):
    q, k, _ = kernel.inputs(1, 8, 8, 1, 512, 64)
    pages = (2**31 // (8 * 64) + 512) // page_size
    if torch.cuda.mem_get_info()[0] < 2**32 * k.element_size():
        pytest.skip("needs more memory")
    cache = k.new_empty(pages, page_size, 8, 64)
    table = torch.arange(pages - 1, pages - 1 - 512 // page_size, -1, device=kernel.device)
    cache[table] = k[0].transpose(0, 1).unflatten(0, (-1, page_size))
    cache = cache.transpose(1, 2)
    found = kernel(q, cache, cache, block_table=table[None], seqused_k=_ints(kernel, [512]))
    assert_same_bits(found[0], kernel(q, k, k)[0])


@pytest.mark.parametrize("form", ["band", "square", *slow("lowest", "bias")])
def test_holes(kernel, draw, form):
    size, total = (1100, 1500) if HAS_GPU else (70, 90)
    inputs, is_real = draw(size, size), torch.zeros(total, dtype=torch.bool, device=kernel.device)
    # Left padding, scattered holes, a long one, and right padding.
    early = 3 + torch.randperm(size // 2 + 5)[: size // 2].sort().values
    places = torch.cat([early, torch.arange(total - 2 - size // 2, total - 2)]).to(kernel.device)
    is_real[places] = True
    q, k, v = (_spread(x, places, total) for x in inputs)
    mask, options, bias = causal(total, total, kernel.device) & is_real, {}, None
    if form == "band":
        mask, options = is_real.expand(total, total), CAUSAL
    elif form == "lowest":
        mask = additive(mask, kernel.dtype, torch.finfo(kernel.dtype).min)
    elif form == "bias":
        mask = additive(mask, torch.float32) + torch.randn(mask.shape, device=kernel.device)
        bias = mask[places][:, places]
    alone = kernel(*inputs, bias, is_causal=True)[0]
    assert_same_bits(kernel(q, k, v, mask, **options)[0][:, :, places], alone)
    decoded = kernel(inputs[0][:, :, -1:], k, v, mask[places[-1]])[0]
    assert_same_bits(decoded, alone[:, :, -1:])
    if HAS_GPU and form != "band":  # Padded queries have their own right values.
        q, k, v = (x.nan_to_num() for x in (q, k, v))
        if form == "lowest":
            mask = additive(mask == 0, kernel.dtype, -1e4)
            mask[:3] = 0
        assert_near_oracle(kernel(q, k, v, mask), q, k, v, mask)


@pytest.mark.parametrize("window", [200, *slow(96, 700)])
@pytest.mark.parametrize("count", [1, *slow(2, 150)])
def test_sliding_window(kernel, draw, window, count):
    total, window = length(1400 if HAS_GPU else 600), length(window)
    q, k, v = draw(total, total)
    options = {"window_left": window - 1, **CAUSAL}
    prefill = kernel(q, k, v, **options)[0]
    for end in (157, 513, 1025, total) if HAS_GPU else (total,):
        start, first = end - count, max(end - count - window + 1, 0)
        step, expected = q[:, :, start:end], prefill[:, :, start:end]
        positions = torch.arange(start, end, device=kernel.device)[None]
        kept = [x[:, :, first:end] for x in (k, v)]
        assert_same_bits(kernel(step, *kept, positions=positions, **options)[0], expected)
        mask = band(total, total, kernel.device, window - 1, 0)[start:end]
        assert_same_bits(kernel(step, k, v, mask, positions=positions)[0], expected)
        if HAS_GPU:  # Behind another sequence's keys, and in a cache that has dropped nothing.
            kept = [_spread(x, slice(9, None), 9 + end - first) for x in kept]
            starts = _ints(kernel, [0, 0, count]), _ints(kernel, [0, 9, 9 + end - first])
            packed = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "positions": positions}
            assert_same_bits(kernel(step, *kept, **packed, **options)[0], expected)
            used = _ints(kernel, [end])
            assert_same_bits(kernel(step, k, v, seqused_k=used, **options)[0], expected)


@pytest.mark.parametrize("junk", [torch.nan, *slow(torch.inf)])
@pytest.mark.parametrize("form", ["causal", *slow("window", "random", "bias")])
def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(kernel, draw, form, junk):
    size = length(700 if HAS_GPU else 300)
    q, k, v = draw(size, size)
    mask = band(size, size, kernel.device, 50 if form == "window" else -1, 0)
    options = {"is_causal": True, "window_left": 50 if form == "window" else -1}
    if form in ("random", "bias"):
        mask = torch.rand(size, size, device=kernel.device) < 0.5
        options = {"mask": mask if form == "random" else additive(mask, kernel.dtype) + 1}
    clean, keys = kernel(q, k, v, **options)[0], [size // 2, size - 3]
    v[:, :, keys[0], 5] = k[:, :, keys[1]] = v[:, :, keys[1]] = junk
    found, sees = kernel(q, k, v, **options)[0], mask[:, keys].any(1)
    assert_same_bits(found[:, :, ~sees], clean[:, :, ~sees])
    assert not found[:, :, sees].isfinite().all(3).any()


PATTERNS = {
    "later keys": lambda query, key: key >= query,
    "dilated": lambda query, key: (key <= query) & ((query - key) % 4 == 0),
}


@pytest.mark.parametrize("pattern", ["later keys", *slow("dilated")])
@pytest.mark.parametrize("padding", [(5, 0), *slow((0, 7), (1, 1))], ids=str)
def test_unusual_masks_under_padding(kernel, draw, pattern, padding):
    size, (left, right) = length(600), padding
    inputs, at = draw(size, size), torch.arange(size, device=kernel.device)
    mask = PATTERNS[pattern](at[:, None], at)
    padded = [_spread(x, at + left, left + size + right) for x in inputs]
    found = kernel(*padded, torch.nn.functional.pad(mask, padding * 2))[0]
    assert_same_bits(found[:, :, at + left], kernel(*inputs, mask)[0])


def test_a_slope_is_no_padding(kernel):
    """The far keys of ALiBi lie as low as a mask's -10000, but must not move the first tile."""
    size = 9900 if HAS_GPU else 70
    q, k, v = kernel.inputs(1, 1, 1, size, size, 64)
    at = torch.arange(size, device=kernel.device)
    mask = 8316 / size * (at - at[:, None]) + additive(causal(size, size, at.device), torch.float32)
    extents = torch.ops.pmpp._mask_extents(mask[-1], backend=kernel.backend)
    assert extents[:2].tolist() == [0, size]
    assert_same_bits(kernel(q[:, :, -1:], k, v, mask[-1])[0], kernel(q, k, v, mask)[0][:, :, -1:])


@pytest.mark.parametrize("is_paged", [False, True])
def test_lengths_and_pages_out_of_range_are_not_followed(kernel, is_paged):
    q, k, v = kernel.inputs(1, 1, 1, 9, 20, 16)
    starts = _ints(kernel, [0, 4, 2**31 - 1])
    options = {"cu_seqlens_k": _ints(kernel, [-(2**31), 2**31 - 1, 7])}
    if is_paged:
        table = _ints(kernel, [[2**31 - 1, 0], [-5, 1]])
        options = {"block_table": table, "seqused_k": _ints(kernel, [2**31 - 1, -3])}
    assert kernel(q, k, v, cu_seqlens_q=starts, **options, **CAUSAL)[0].isfinite().all()
