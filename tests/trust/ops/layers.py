"""Random cases of the ops behind convolutional and recurrent layers, against fp64."""

import torch
from support import assert_same_bits
from support.invariance import exact_convolution
from support.matmul import DTYPES, normal
from support.recurrence import stepwise
from torch.nn import functional

from trust import calls
from trust.cases import Layout
from trust.trial import Bounds, Trial


def _draw_convolution(draws):
    rank, dtype = draws.choice([1, 2, 2, 3]), draws.choice(draws.usable(DTYPES))
    groups, transposed = draws.choice([1, 1, 2, 8 if draws.on_gpu else 1]), draws.chance(0.3)
    inputs, outputs = draws.choice([1, 1, 3, 8, 24, 48, 48]), draws.choice([1, 1, 2, 16, 40])
    most = 1 if draws.chance(0.2) else 3 if rank < (3 if draws.on_gpu else 2) else 2
    taps, stride, dilation = ([draws.randint(1, most) for _ in range(rank)] for _ in "tsd")
    stride = stride if draws.chance(0.5) else [1] * rank
    options = {"stride": stride, "dilation": dilation, "transposed": transposed, "groups": groups}
    options["padding"] = [draws.randint(0, (each - 1) // 2) for each in taps]
    options["output_padding"] = [draws.randrange(each) * transposed for each in stride]
    reach = [(each - 1) * step + 1 for each, step in zip(taps, dilation, strict=True)]
    sizes = [each + draws.size((90, 8, 2)[rank - 1]) for each in reach]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    order = [1, *range(rank + 1, 1, -1), 0] if draws.chance(0.4) else None
    tensors = (
        draws.input([draws.own.randint(1, 2), groups * inputs, *sizes], dtype, order),
        draws.input([*channels, *taps], dtype, order),
        draws.input([groups * outputs], dtype) if draws.chance(0.5) else None,
    )
    return {"inputs": tensors, "out": None, "options": options}


def _judge_convolution(case, result, *tensors):
    sizes = exact_convolution(*(t if t is None else t.abs() for t in tensors), **case.options)
    error = 2**-10 if result.dtype == torch.float32 else 4e-6  # fp32 takes TF32, as cuDNN does.
    exact = exact_convolution(*tensors, **case.options)
    Bounds(exact, error * sizes).check(result, tensors[0].dtype)


def _last_sample_alone(case, memory, result, device):
    (x, *others), _ = memory.place(device)
    alone = calls.call(case, (x[-1:].contiguous(), *others), None)
    assert_same_bits(alone, result[-1:])


def _draw_batch_norm(draws):
    dtype, channels = draws.choice(draws.usable(DTYPES)), max(draws.size(80), 1)
    shape = [draws.own.randint(1, 3), channels, draws.size(20), draws.size(20)]
    layout = draws.choice([torch.contiguous_format, torch.channels_last])
    x = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    wide, count = draws.choice([dtype, torch.float32]), draws.choice([2, 4, 4])
    vectors = [draws.layout([channels], wide) if i < count else None for i in range(4)]
    variances = [draws.own.uniform(0.1, 4) for _ in range(channels)]
    tensors = Layout.of(x), *vectors
    return {"inputs": tensors, "out": None, "options": {"eps": 1e-5}, "given": {2: variances}}


def _judge_batch_norm(case, result, *tensors):
    exact = functional.batch_norm(*(t if t is None else t.double() for t in tensors))
    Bounds(exact, 2e-5 * (1 + exact.abs())).check(result, tensors[0].dtype)


def _sequences(draws, batch, tokens):
    """The layout of the numbers of packed sequences, or None, and their values."""
    numbers = [draws.own.randrange(12) // 11 for _ in range(batch * tokens)]
    return draws.layout([batch, tokens], torch.int64) if draws.chance(0.5) else None, numbers


def _draw_causal(draws):
    dtype, batch = draws.choice(draws.usable(DTYPES)), draws.own.randint(1, 2)
    channels, tokens = max(draws.size(600), 1), draws.size(40)
    sequences, numbers = _sequences(draws, batch, tokens)
    tensors = (
        draws.input([batch, channels, tokens], dtype),
        draws.input([channels, draws.randint(1, 4)], dtype),
        draws.input([channels], dtype) if draws.chance(0.5) else None,
        sequences,
    )
    options = {"first": draws.own.randint(0, tokens // 2), "silu": draws.chance(0.7)}
    return {"inputs": tensors, "out": None, "options": options, "given": {3: numbers}}


def _judge_causal(case, result, x, weight, bias, sequences):
    exact = torch.zeros_like(x, dtype=torch.float64)
    for t in range(x.shape[2]):
        for back in range(min(weight.shape[1], t + 1)):
            seen = 1 if sequences is None else (sequences[:, t] == sequences[:, t - back])[:, None]
            exact[:, :, t] += x[:, :, t - back].double() * weight[:, -1 - back] * seen
    exact = (exact if bias is None else exact + bias[:, None])[:, :, case.options["first"] :]
    exact = functional.silu(exact) if case.options["silu"] else exact
    Bounds(exact, 4e-6 * (1 + exact.abs())).check(result, x.dtype)


def _draw_recurrence(draws):
    dtype, rule = draws.choice(DTYPES), draws.choice(["add", "delta", "row_delta"])
    batch, tokens = draws.randint(1, 3), draws.size(draws.choice([4, 40]))
    key_heads, rows, columns = draws.randint(1, 2), max(draws.size(256), 1), max(draws.size(90), 1)
    heads, transposed = key_heads * draws.randint(1, 2), draws.chance(0.4)
    rows = min(rows, 256)
    if draws.plain and draws.chance(0.3):  # As in decode, which has a kernel of its own.
        tokens, rows, columns = 1, 128, 128

    def dense(count, width, dtype):
        layout = draws.layout([batch, tokens, count, width], dtype, [3, 2, 1, 0])
        return layout._replace(strides=(*layout.strides[:3], 1))

    state = [batch, heads, *((columns, rows) if transposed else (rows, columns))]
    sequences, numbers = _sequences(draws, batch, tokens)
    decay = dense(heads, rows if rule == "row_delta" else 1, torch.float32)
    tensors = (
        *(dense(key_heads, rows, dtype), dense(key_heads, rows, dtype)),
        *(dense(heads, columns, dtype), decay),
        draws.layout([batch, tokens, heads], draws.choice([dtype, torch.float32])),
        draws.input(state, torch.float32) if draws.chance(0.7) else None,
        sequences,
    )
    count = batch * tokens * heads
    given = {3: [-draws.own.random() / 4 for _ in range(count * decay.shape[3])], 6: numbers}
    given[4] = [draws.own.random() for _ in range(count)]
    options = {"delta": rule != "add", "normalize": rule != "add", "transposed": transposed}
    options |= {"scale": 0.5, "widen": draws.chance(0.5)}
    return {"inputs": tensors, "out": None, "options": options, "given": given}


def _judge_recurrence(case, results, *tensors):
    exact = stepwise(*tensors, **{**case.options, "widen": True})
    dtypes = torch.float32 if case.options["widen"] else tensors[0].dtype, torch.float32
    for result, each, dtype in zip(results, exact, dtypes, strict=True):
        size = each.abs().max() if each.numel() else 0
        Bounds(each.double(), torch.full_like(each, 2e-5) * (1 + size)).check(result, dtype)


def _values(case, count, dtype):
    return normal(count, dtype=dtype, device="cpu")


TRIALS = {
    "_convolution": Trial(_draw_convolution, _judge_convolution, _values, _last_sample_alone),
    "_batch_norm": Trial(_draw_batch_norm, _judge_batch_norm, _values, _last_sample_alone),
    "_causal_convolution": Trial(_draw_causal, _judge_causal, _values),
    "_linear_attention": Trial(_draw_recurrence, _judge_recurrence, _values),
}
