"""`attn_implementation="pmpp"`, and a default attention in the mode, compute what eager does."""

import copy
import importlib
import operator
from unittest import mock

import pytest
import torch
from support.invariance import DEVICE, device, pmpp_calls  # noqa: F401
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
from torch.utils._python_dispatch import TorchDispatchMode

import pmpp
from pmpp.integrations.transformers import attention_batching

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error:pmpp")]

NAMES = ["llama", *WINDOWED]
SMALL = {"hidden_size": 32, "intermediate_size": 32}


def pair(name):
    """A model on pmpp's attention, and the same on the one that it writes out."""
    window = 5 if name in WINDOWED else None
    eager = build(name, torch.float32, DEVICE, window, **SMALL, attn_implementation="eager")
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("pmpp")
    return ours, eager


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [*NAMES, "bert", "gpt2"])
def test_outputs_and_gradients_with_padding_anywhere(name):
    models, (batch, _) = pair(name), with_holes(sequences(3, 14, DEVICE), 3)
    is_token = batch["attention_mask"].bool()
    outputs = [model(**batch)[0][is_token] for model in models]
    assert_near(*outputs)
    weights = torch.randn_like(outputs[0]) / len(outputs[0])
    for output in outputs:
        output.backward(weights)
    for ours, eager in zip(*(model.parameters() for model in models), strict=True):
        assert_near(ours.grad, eager.grad)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_chunks_and_decoding(name, kind):
    (ours, eager), rows = pair(name), sequences(2, 14, DEVICE)
    batch, _ = padded(rows, "left")
    is_token = batch["attention_mask"].bool()
    found = in_steps(ours, batch, (3, 1, 4, 1, 4, 1), new_cache(ours, kind, 20))
    assert_near(found[is_token], eager(**batch).logits[is_token])
    del batch["position_ids"]
    settings = {"max_new_tokens": 3, "cache_implementation": kind, "disable_compile": True}
    assert torch.equal(ours.generate(**batch, **settings), eager.generate(**batch, **settings))


def assert_batches_as_eager(ours, eager):
    rows = sequences(3, 14, ours.device)
    found = generate_batch(ours, rows, 4, page=4, max_batch_tokens=9)
    for row, (tokens, log_probabilities) in zip(rows, found, strict=True):
        logits = eager(torch.cat([row, row.new_tensor(tokens[:-1])])[None]).logits[0, -4:]
        assert tokens == logits.argmax(1).tolist()
        assert_near(logits.new_tensor(log_probabilities), logits.log_softmax(1).amax(1))


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_continuous_batching(name):
    ours, eager = pair(name)
    assert_batches_as_eager(ours, eager)
    assert ours.config._attn_implementation == "pmpp"


@pytest.mark.parametrize(
    "path",
    [
        "continuous_api.ContinuousBatchProcessor._generation_step",
        "initialization.is_flash_attention_requested",
        "input_outputs.ContinuousBatchingIOs._get_graph_key",
        "model_runner.ModelRunner._capture_graph",
        "model_runner.ModelRunner.run_one_warmup",
    ],
)
def test_this_version_has_each_place_that_safe_graphs_need(path):
    function = operator.attrgetter(path)(importlib.import_module(attention_batching.MODULE))
    assert function.__code__.co_filename == attention_batching.__file__


@pytest.mark.gpu
def test_continuous_batching_on_the_cpu_beside_a_gpu():
    assert_batches_as_eager(*(model.cpu() for model in pair("llama")))


@pytest.mark.gpu
@pytest.mark.parametrize("reads_a_tensor", [False, True])
def test_batching_replays_graphs_unless_the_model_cannot_be_captured(reads_a_tensor, caplog):
    ours, eager = pair("llama")
    if reads_a_tensor:
        ours.model.norm.register_forward_pre_hook(lambda _, x: x if x[0].any() else None)
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", side_effect=replay, autospec=True
    ) as spy:
        with caplog.at_level("INFO", "pmpp"):
            assert_batches_as_eager(ours, eager)
        assert spy.called != reads_a_tensor
    assert ("runs without CUDA graphs" in caplog.text) == reads_a_tensor


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_step_waits_for_inputs_that_a_busy_gpu_clears_late(name, monkeypatch):
    inputs = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    reset = inputs.reset

    def late(self):
        torch.cuda._sleep(200_000_000)
        reset(self)

    monkeypatch.setattr(inputs, "reset", late)
    assert_batches_as_eager(*pair(name))


@pytest.mark.gpu
def test_a_kept_manager_does_not_replay_torchs_kernels_in_the_mode():
    model, rows = pair("llama")[0], sequences(3, 14, DEVICE)
    with pmpp.batch_invariant():
        expected = generate_batch(model, rows, 3)
    assert generate_batch(model, rows, 3, keep=True) != expected
    with pmpp.batch_invariant():
        assert generate_batch(model, rows, 3) == expected


@pytest.mark.parametrize("has_lengths", [False, True])
@torch.no_grad()
def test_rows_of_the_flattening_collator(has_lengths):
    (ours, eager), rows = pair("mistral"), sequences(3, 14, DEVICE)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_lengths)
    batch = collate([{"input_ids": row.tolist()} for row in rows])
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    assert_near(ours(**batch).logits, torch.cat([eager(row[None]).logits for row in rows], 1))


def test_a_manager_from_the_mode_still_works_outside_it():
    model, rows = build("llama", torch.float32, DEVICE, **SMALL), sequences(3, 14, DEVICE)
    with pmpp.batch_invariant():
        expected = generate_batch(model, rows, 3, keep=True)
    found = generate_batch(model, rows, 3)
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    assert model.config._attn_implementation == "sdpa"


def test_a_function_that_the_program_registered_stays(monkeypatch):
    registry, masks = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, []
    stock = registry["sdpa"]

    def own(*args, **kwargs):
        masks.append(args[4])
        return stock(*args, **kwargs)

    monkeypatch.setitem(registry._local_mapping, "sdpa", own)
    with pmpp.batch_invariant():
        build("llama", torch.float32, DEVICE, **SMALL)(**with_holes(sequences(2, 5, DEVICE), 2)[0])
    assert [type(mask) for mask in masks] == [torch.Tensor] * 2


def test_a_position_bias_and_cross_attention():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    configs = [transformers.T5Config(attn_implementation=x, **sizes) for x in ("pmpp", "eager")]
    model, eager = (transformers.T5Model(config).to(DEVICE).eval() for config in configs)
    model.load_state_dict(eager.state_dict())
    batch, _ = padded(sequences(2, 9, DEVICE), "right")
    inputs = batch["input_ids"], batch["attention_mask"], batch["input_ids"][:, :3]
    expected = eager(*inputs)[0]
    assert (
        pmpp_calls(lambda: assert_near(model(*inputs)[0], expected)).count("pmpp::_attention") >= 3
    )


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and 0 not in result.stride():
            self.seen.add(tuple(result.shape[-2:]))
        return result


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@torch.no_grad()
def test_no_square_is_built(name):
    (ours, eager), row = pair(name), sequences(1, 23, DEVICE)[0]
    batches = [packed([row[:9], row[9:]])[0], with_holes([row[:20], row[:7]], 3)[0]]
    for model, is_built in (ours, False), (eager, True):
        with Shapes() as shapes:
            for batch in batches:
                model(**batch, use_cache=False), model(**batch, use_cache=True)
        assert ((23, 23) in shapes.seen) == is_built


def test_code_that_reads_the_mask_gets_the_square():
    model, masks = pair("llama")[0], []
    layer = model.model.layers[0]
    layer.register_forward_pre_hook(
        lambda *x: masks.append(x[2]["attention_mask"]), with_kwargs=True
    )
    model(torch.tensor([[0, 5, 6]], device=DEVICE), torch.tensor([[0, 1, 1]], device=DEVICE))
    (mask,), expected = masks, [[[[False] * 3, [False, True, False], [False, True, True]]]]
    for read in mask.clone(), mask[:, :, :, :3], torch.cat([mask]), mask == 1, mask.to(torch.bool):
        assert read.tolist() == expected
    assert mask.to(DEVICE) is not mask and type(mask.to(DEVICE)) is type(mask)


@pytest.mark.parametrize(
    ("changes", "dtype", "reason"),
    [({"attention_dropout": 0.5}, torch.float32, "dropout is 0.5"), ({}, torch.float64, "float64")],
)
def test_what_it_cannot_run_is_refused_by_name_and_warned_of_in_the_mode(changes, dtype, reason):
    model = build("llama", dtype, DEVICE, **SMALL, **changes).train()
    batch, _ = padded(sequences(2, 5, DEVICE), "left")
    with pmpp.batch_invariant(), pytest.warns(RuntimeWarning) as caught:
        model(**batch)
    assert any("scaled_dot_product_attention" in str(each.message) for each in caught)
    model.set_attn_implementation("pmpp")
    with pytest.raises(ValueError, match=f"LlamaAttention, since .*{reason}"):
        model(**batch)


@torch.no_grad()
def test_sparse_attention_warns_in_decode_only():
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "index_n_heads": 2, "index_topk": 2}
    config = transformers.AutoConfig.for_model(
        "deepseek_v32",
        **{"vocab_size": 9, "num_hidden_layers": 1, **SMALL, **sizes},
        **{"num_attention_heads": 2, "num_key_value_heads": 2},
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    tokens = torch.arange(2, 7, device=DEVICE)[None]
    with pmpp.batch_invariant():
        model(tokens)
        with pytest.warns(RuntimeWarning, match="sparse attention gives other bits in decode"):
            model.generate(tokens, min_new_tokens=2, max_new_tokens=2)


@torch.no_grad()
def test_the_mode_replaces_eager_attention_only_where_it_is_the_default():
    batch, _ = padded(sequences(2, 7, DEVICE), "left")
    sinks, plain = pair("gpt_oss")[1], pair("llama")[1]
    expected = sinks(**batch, output_attentions=True).attentions
    with pmpp.batch_invariant():
        assert "pmpp::_attention" in pmpp_calls(lambda: sinks(**batch))
        assert "pmpp::_attention" not in pmpp_calls(lambda: plain(**batch))
        assert_near(sinks(**batch, output_attentions=True).attentions, expected)
    assert "pmpp::_attention" not in pmpp_calls(lambda: sinks(**batch))
