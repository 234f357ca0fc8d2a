"""Models with recurrent layers, in the mode. Warnings are errors: all must be covered."""

import re
import sys

import pytest
import torch
from support import assert_same_bits
from support.compiler import device  # noqa: F401
from support.invariance import DEVICE, invariant_device  # noqa: F401
from support.tiny_models import RECURRENT, build, in_steps, new_cache, padded, sequences, with_holes

import pmpp

transformers = pytest.importorskip("transformers")

ON_GPU = DEVICE == "cuda"
DTYPE, COUNT, LONGEST = (torch.bfloat16, 4, 150) if ON_GPU else (torch.float32, 2, 6)

pytestmark = pytest.mark.filterwarnings("error:pmpp")


@pytest.mark.parametrize("name", RECURRENT)
def test_padding_packing_chunks_and_decode(invariant_device, name):  # noqa: F811
    model, rows = build(name, DTYPE, invariant_device), sequences(COUNT, LONGEST, invariant_device)
    with pmpp.batch_invariant(), torch.no_grad():
        alone = [model(row[None]).logits[0] for row in rows]
        batch, places = padded(rows, "left")
        cache = new_cache(model, "dynamic", 0)
        together = in_steps(model, batch, (2, LONGEST - 4, 1, 1), cache)
        for place, expected in zip(places, alone, strict=True):
            assert_same_bits(together[place], expected)

        positions = torch.cat([torch.arange(len(row), device=row.device) for row in rows])
        packed = model(torch.cat(rows)[None], position_ids=positions[None], use_cache=False)
        assert_same_bits(packed.logits[0], torch.cat(alone))


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "nemotron_h"])
def test_logits_and_gradients_are_those_of_the_library(device, name):  # noqa: F811
    model = build(name, torch.float32, device).train()
    tokens = torch.randint(2, 1000, (2, 70 if ON_GPU else 5), device=device)

    def step():
        output = model(tokens, labels=tokens, use_cache=False)
        return output.logits, *torch.autograd.grad(output.loss, [*model.parameters()])

    functions = dict(vars(sys.modules[type(model).__module__]))
    with pmpp.batch_invariant():
        found = step()
    assert vars(sys.modules[type(model).__module__]).items() >= functions.items()
    for ours, theirs in zip(found, step(), strict=True):
        assert (ours - theirs).norm() <= 5e-3 * theirs.norm() + 1e-7


@torch.no_grad()
def test_padding_among_tokens_does_not_start_a_sequence(device):  # noqa: F811
    """Zamba2 passes the mask to its layers by position."""
    model = build("zamba2", torch.float32, device)
    batch, _ = with_holes(sequences(2, 6, device), 4)
    is_token = batch["attention_mask"].bool()
    expected = model(**batch).logits[is_token]
    with pmpp.batch_invariant():
        torch.testing.assert_close(model(**batch).logits[is_token], expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("key", ["seq_idx", "cu_seqlens"])
def test_the_librarys_own_marks_of_packing_are_followed(invariant_device, key):  # noqa: F811
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    marks = {"seq_idx": [[0, 0, 0, 1, 1]], "cu_seqlens": [0, 3, 5]}[key]
    marks = torch.tensor(marks, dtype=torch.int32, device=invariant_device)
    q, k, v = torch.rand(3, 1, 5, 2, 8, device=invariant_device)
    given = q, k, v, -q[..., 0], k[..., 0]
    with pmpp.batch_invariant():
        packed, _ = module.torch_chunk_gated_delta_rule(*given, **{key: marks})
        alone, _ = module.torch_chunk_gated_delta_rule(*(each[:, 3:] for each in given))
    assert_same_bits(packed[:, 3:], alone)


@pytest.mark.parametrize(
    ("name", "layer"), [("mamba", "mamba_selective_scan"), ("rwkv", "RwkvSelf")]
)
def test_a_layer_that_is_not_covered_is_named(invariant_device, name, layer):  # noqa: F811
    config = transformers.AutoConfig.for_model(
        name, hidden_size=16, num_hidden_layers=2, vocab_size=9
    )
    with pmpp.batch_invariant(), pytest.warns(RuntimeWarning) as caught:
        # Unless another test has, this imports the model's module inside the block.
        model = transformers.AutoModel.from_config(config).to(invariant_device)
        model(torch.tensor([[1, 2, 3]], device=invariant_device))
    assert any(re.search(f"recurrent layer.*{layer}", str(each.message)) for each in caught)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_a_compiled_model_has_eagers_bits_and_gradients(device, name):  # noqa: F811
    model, tokens = build(name, DTYPE, device), torch.randint(2, 1000, (2, 32), device=device)
    # On a CPU, Inductor's activations are not eager's.
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    weight = model.get_input_embeddings().weight
    with pmpp.batch_invariant():
        found, expected = (each(tokens, use_cache=False).logits for each in (compiled, model))
        assert_same_bits(found, expected)
        ours, theirs = (torch.autograd.grad(x.sum(), weight)[0].float() for x in (found, expected))
    assert (ours - theirs).norm() <= 0.05 * theirs.norm()
