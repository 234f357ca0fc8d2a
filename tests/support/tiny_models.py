"""Small `transformers` models from their configs, and the ways to run a sequence through one."""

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
    "falcon_h1": {
        **_DECODER,
        **{"mamba_d_ssm": 256, "mamba_n_heads": 32, "mamba_d_head": 8, "mamba_d_state": 16},
    },
}


def build(name, dtype, device, **changes):
    transformers = pytest.importorskip("transformers")
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0} if name != "vit" else {}
    settings = {**(CONFIGS | MIXTURES | RECURRENT)[name], **tokens, **changes}
    config = transformers.AutoConfig.for_model(name, **settings)
    is_decoder = name in (*DECODERS, *MIXTURES, *RECURRENT)
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    with torch.device(device):
        model = auto.from_config(config, dtype=dtype).eval()
    with torch.no_grad():  # A bias of zero would hide where it is added.
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(0, 0.1)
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
    mask = (tokens != 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}, places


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
