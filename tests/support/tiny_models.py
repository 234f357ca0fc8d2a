"""Small `transformers` models from their configs, and the ways to run a sequence through one."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch

VOCABULARY = 1003
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,
}
_ENCODER = {
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.08,
}
#: By the `model_type` of `transformers`.
CONFIGS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER,
    "gemma3_text": {**_DECODER, "layer_types": ["sliding_attention", "full_attention"]},
    # It writes attention out as products, and caps the scores.
    "gemma2": {**_DECODER, "attn_implementation": "eager"},
    "gpt2": {
        **{"vocab_size": VOCABULARY, "n_embd": 256, "n_layer": 2, "n_head": 4},
        **{"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "initializer_range": 0.08},
    },
    "bert": {**_ENCODER, "vocab_size": VOCABULARY},
    "vit": {**_ENCODER, "image_size": 96, "patch_size": 16},
}
DECODERS = [name for name in CONFIGS if name not in ("bert", "vit")]
#: Decoders too. Their experts have tests of their own.
MIXTURES = {
    "qwen3_moe": {
        **_DECODER,
        **{"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 96},
        "norm_topk_prob": True,
    },
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
}
_HYBRID = {**_DECODER, "layer_types": ["linear_attention", "full_attention"]}
# A CPU computes the last elements of a row of gates otherwise, unless it is of whole vectors.
_DELTA = {
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 24, "linear_value_head_dim": 8},
}
_ALL_DENSE = {"mlp_only_layers": [0, 1]}
#: Decoders with a recurrent layer.
RECURRENT = {
    "qwen3_5_text": _HYBRID | _DELTA,
    "qwen3_next": _HYBRID | _DELTA | _ALL_DENSE,
    "olmo_hybrid": _HYBRID | _DELTA,
    "kimi_linear": {
        **_HYBRID,
        **{"num_key_value_heads": 4, "linear_num_heads": 32, "linear_head_dim": 8},
        **{"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64},
        "mlp_layer_types": ["dense", "dense"],
    },
    "nemotron_h": {
        **_DECODER,
        **{"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 32, "n_groups": 2},
        **{"mamba_head_dim": 8, "ssm_state_size": 16, "time_step_min": 0.05},
    },
    # Its layers are given no positions.
    "granitemoehybrid": {
        **_HYBRID,
        **{"mamba_n_heads": 32, "mamba_expand": 1, "mamba_d_state": 16},
        **{"num_local_experts": 0, "shared_intermediate_size": 256},
    },
    "zamba2": {
        **{name: value for name, value in _DECODER.items() if name != "head_dim"},
        **{"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 32, "mamba_d_state": 16},
    },
    "falcon_h1": {
        **_DECODER,
        **{"mamba_d_ssm": 256, "mamba_n_heads": 32, "mamba_d_head": 8, "mamba_d_state": 16},
    },
}
_SLIDING = {**_DECODER, "layer_types": ["sliding_attention", "full_attention"]}
#: Decoders with a sliding window, and with sinks, a soft cap or heads of 512.
WINDOWED = {
    "mistral": _DECODER,
    "gemma2": {**_SLIDING, "attn_logit_softcapping": 1.5},
    "gemma4_text": {
        **_SLIDING,
        **{"global_head_dim": 512, "hidden_size_per_layer_input": 0},
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gpt_oss": {**_SLIDING, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def build(name, dtype, device, window=None, **changes):
    transformers = pytest.importorskip("transformers")
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0} if name != "vit" else {}
    own = (
        {**WINDOWED[name], "sliding_window": window}
        if window
        else (CONFIGS | MIXTURES | RECURRENT)[name]
    )
    settings = {**own, **tokens, **changes}
    config = transformers.AutoConfig.for_model(name, **settings)
    is_decoder = name in (*DECODERS, *MIXTURES, *RECURRENT, *WINDOWED)
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    with torch.device(device):
        model = auto.from_config(config, dtype=dtype).eval()
    with torch.no_grad():  # A bias of zero would hide where it is added.
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(0, 0.1)
            elif key.endswith("sinks"):
                parameter.normal_()
    return model


def sequences(count, longest, device):
    lengths = [longest, *torch.randint(3, longest, (count - 1,)).tolist()]
    order = torch.randperm(count).tolist()
    return [torch.randint(2, VOCABULARY, (lengths[index],), device=device) for index in order]


def padded(rows, side, extra=0):
    """A batch's arguments, and for each row the slice that holds its tokens."""
    width = max(map(len, rows)) + extra
    tokens = rows[0].new_zeros(len(rows), width)
    places = []
    for index, row in enumerate(rows):
        room = width - len(row)
        start = {"left": room, "right": 0, "both": room // 2}[side]
        places.append((index, slice(start, start + len(row))))
        tokens[places[-1]] = row
    return _batch(tokens), places


def packed(rows):
    """One row that holds them all, as `DataCollatorWithFlattening` makes it, and their slices."""
    ends = list(itertools.accumulate(map(len, rows)))
    positions = torch.cat([torch.arange(len(row), device=row.device) for row in rows])
    places = [(0, slice(end - len(row), end)) for row, end in zip(rows, ends, strict=True)]
    return {"input_ids": torch.cat(rows)[None], "position_ids": positions[None]}, places


def with_holes(rows, extra):
    """Like `padded`, with a row's tokens strewn among its padding. The last slot has a token."""
    width = max(map(len, rows)) + extra
    tokens, places = rows[0].new_zeros(len(rows), width), []
    for index, row in enumerate(rows):
        places.append((index, [*sorted(random.sample(range(width - 1), len(row) - 1)), width - 1]))
        tokens[places[-1]] = row
    return _batch(tokens), places


def _batch(tokens):
    mask = (tokens != 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}


def generate_batch(model, rows, new_tokens, page=256, keep=False, **settings):
    """Each request's greedy tokens and their log-probabilities, by continuous batching."""
    import transformers

    config = transformers.ContinuousBatchingConfig
    page_size = "page_size" if hasattr(config, "page_size") else "block_size"
    settings = {page_size: page, "num_blocks": 64, "max_batch_tokens": 512, **settings}
    # Each call ends with a collection, which takes a second and only matters for CUDA graphs.
    with contextlib.nullcontext() if rows[0].is_cuda else mock.patch("gc.collect"):
        results = model.generate_batch(
            [row.tolist() for row in rows],
            transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1),
            config(return_logprobs=True, **settings),
            persistent_manager=keep,
        )
    assert [each.error for each in results.values()] == [None] * len(rows)
    return [(each.generated_tokens, each.logprobs) for each in results.values()]


def new_cache(model, kind, length):
    import transformers

    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


def in_steps(forward, batch, steps, cache, mask_length=None):
    """The logits of a batch that is fed in pieces of these lengths.

    `mask_length` gives the masks of all steps one shape.
    """
    logits, start = [], 0
    for step in steps:
        end = start + step
        piece = {name: batch[name][:, start:end].clone() for name in ("input_ids", "position_ids")}
        mask = batch["attention_mask"][:, :end].clone()
        mask = torch.nn.functional.pad(mask, (0, (mask_length or end) - end))
        output = forward(**piece, attention_mask=mask, past_key_values=cache, use_cache=True)
        logits.append(output.logits.clone())
        start = end
    return torch.cat(logits, 1)
