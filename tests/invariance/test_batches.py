"""The promise on packed rows, holes, paged caches and sliding windows, and for gradients."""

import pytest
import torch
from support import assert_same_bits
from support.invariance import DEVICE, device, invariant_device  # noqa: F401
from support.tiny_models import (
    WINDOWED,
    build,
    generate_batch,
    in_steps,
    new_cache,
    packed,
    padded,
    sequences,
    with_holes,
)

import pmpp

ON_GPU = DEVICE == "cuda"
DTYPES = [torch.bfloat16, torch.float32] if ON_GPU else [torch.float32]
#: On a GPU the longest sequence spans two chunks of keys.
COUNT, LONGEST, WINDOW = (8, 700, 96) if ON_GPU else (3, 9, 4)
#: The stand-ins on the CPU are slow, and there is none for the grouped product.
ON_CPU = {"hidden_size": 32, "intermediate_size": 32, "experts_implementation": "eager"}

pytestmark = [
    pytest.mark.filterwarnings("error:pmpp"),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]


@pytest.fixture(autouse=True)
def mode(invariant_device):  # noqa: F811
    with pmpp.batch_invariant(), torch.no_grad():
        yield


def start(name, dtype, **changes):
    """A model on its default attention, some sequences, and the logits of each alone."""
    model = build(
        name,
        dtype,
        DEVICE,
        WINDOW if name in WINDOWED else None,
        **({} if ON_GPU else ON_CPU),
        **changes,
    )
    rows = sequences(COUNT, LONGEST, DEVICE)
    return model, rows, [model(row[None]).logits[0] for row in rows]


def assert_as_alone(logits, places, alone):
    for place, expected in zip(places, alone, strict=True):
        assert_same_bits(logits[place], expected)


@pytest.mark.parametrize("name", ["llama", *WINDOWED])
def test_packed_rows(name, dtype):
    model, rows, alone = start(name, dtype)
    batch, places = packed(rows)
    ends = rows[0].new_tensor([0, *(place.stop for _, place in places)]).int()
    positions = batch["position_ids"][0]
    at = torch.arange(len(positions), device=DEVICE)
    behind = at[:, None] - at
    masks = {
        kind: torch.where((behind >= 0) & (behind <= reach[:, None]), 0, -torch.inf).to(dtype)
        for kind, reach in (("full", positions), ("sliding", positions.clamp(max=WINDOW - 1)))
    }
    masks = {f"{kind}_attention": mask[None, None] for kind, mask in masks.items()}
    mask = {"llama": masks["full_attention"], "mistral": masks["sliding_attention"]}.get(
        name, masks
    )
    for extra in (
        {"use_cache": False},
        {"use_cache": True},
        {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends},
        {"attention_mask": mask},
    ):
        assert_as_alone(model(**batch, **extra).logits, places, alone)
    turned, other_places = packed(rows[::-1])
    both = {key: torch.cat([turned[key], batch[key]]) for key in batch}
    logits = model(**both).logits
    assert_as_alone(logits, other_places, alone[::-1])
    assert_as_alone(logits[1:], places, alone)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_padding_anywhere(name, dtype):
    model, rows, alone = start(name, dtype)
    for extra in 1, LONGEST // 3:
        batch, places = with_holes(rows, extra)
        assert_as_alone(model(**batch).logits, places, alone)
    width = batch["input_ids"].shape[1]
    for kind in "dynamic", "static":
        steps = (width // 2, width - width // 2 - 2, 1, 1)
        assert_as_alone(
            in_steps(model, batch, steps, new_cache(model, kind, width + 5)), places, alone
        )


def test_a_prefix_cache_shared_by_padded_suffixes(dtype):
    model, (prefix, *rows), _ = start("llama", dtype)
    cache = model(prefix[None]).past_key_values
    cache.batch_repeat_interleave(len(rows))
    batch, places = padded(rows, "left")
    batch["attention_mask"] = torch.nn.functional.pad(
        batch["attention_mask"], (len(prefix), 0), value=1
    )
    batch["position_ids"] += len(prefix)
    alone = [model(torch.cat([prefix, row])[None]).logits[0, len(prefix) :] for row in rows]
    assert_as_alone(model(**batch, past_key_values=cache).logits, places, alone)


@pytest.mark.parametrize("name", WINDOWED)
def test_decoding_after_the_window_has_slid(name, dtype):
    import transformers

    model, rows, alone = start(name, dtype)
    batch, places = padded(rows, "left")
    assert_as_alone(model(**batch).logits, places, alone)
    first = WINDOW - 1
    steps = (first, 1, 1, LONGEST - first - 4, 1, 1)
    caches = [new_cache(model, kind, LONGEST + 5) for kind in ("dynamic", "static")]
    for cache in *caches, transformers.DynamicCache():  # The last drops no keys.
        assert_as_alone(in_steps(model, batch, steps, cache), places, alone)


def test_attention_that_is_written_out(dtype):
    model, rows, alone = start("mistral", dtype, attn_implementation="eager")
    batch, places = packed(rows)
    assert_as_alone(model(**batch, use_cache=False).logits, places, alone)
    batch, places = padded(rows, "left")
    logits = in_steps(model, batch, (LONGEST - 2, 1, 1), new_cache(model, "dynamic", 0))
    assert_as_alone(logits, places, alone)
    batch["attention_mask"][:, -2] = 0
    with pytest.warns(RuntimeWarning, match="padding between a row's tokens"):
        model(**batch)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_continuous_batching(name, dtype):
    model, rows, _ = start(name, dtype)
    new, default = 6 if ON_GPU else 2, model.config._attn_implementation
    wide = generate_batch(model, rows, new, max_batch_tokens=4096 if ON_GPU else 32)
    narrow = generate_batch(
        model, rows[::-1], new, 32 if ON_GPU else 4, max_batch_tokens=LONGEST // 2, num_blocks=512
    )
    assert wide == narrow[::-1] and model.config._attn_implementation == default
    for row, (tokens, log_probabilities) in zip(rows, wide, strict=True):
        logits = model(torch.cat([row, row.new_tensor(tokens[:-1])])[None]).logits[0, -new:]
        assert logits.float().softmax(1).amax(1).log().tolist() == log_probabilities


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma4_text", "gpt_oss"])
def test_a_step_has_the_same_gradients_on_every_run(name, dtype):
    model, rows, _ = start(name, dtype)
    rows = [row % 7 + 2 for row in rows]  # Many tokens share a row of the embedding.
    for batch in padded(rows, "left")[0], packed(rows)[0]:
        runs = []
        for _ in range(3 if ON_GPU else 2):
            with torch.enable_grad():
                loss = model.train()(**batch, labels=batch["input_ids"], use_cache=False).loss
                runs.append(torch.autograd.grad(loss, [*model.parameters()]))
        for first, *others in zip(*runs, strict=True):
            assert first.isfinite().all()
            for other in others:
                assert_same_bits(other, first)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_compiled_whole(name, dtype):
    model, rows, alone = start(name, dtype)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    batch, places = packed(rows)
    assert_as_alone(compiled(**batch, use_cache=name == "llama").logits, places, alone)
    if name == "mistral":
        batch, places = padded(rows, "left")
        calls = iter([model, compiled])
        cache = new_cache(model, "static", LONGEST + 5)
        logits = in_steps(lambda **x: next(calls)(**x), batch, (LONGEST - 1, 1), cache)
        assert_as_alone(logits, places, alone)
