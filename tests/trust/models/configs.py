"""Shrinks the default config of any model of `transformers`, by the names of its fields."""

import copy
import dataclasses
import itertools
import re

import torch
import transformers
from support.invariance import DEVICE
from support.tiny_models import VOCABULARY

# All models have the same sizes, so that they share their compiled kernels.
WIDTH, HEADS, HEAD, LAYERS, EXPERTS, PATCH, IMAGE = 256, 4, 64, 4, 8, 16, 64
WINDOW = 48 if DEVICE == "cuda" else 8
#: The tokens below this one are kept for padding, images and the like.
FIRST_WORD = 64

_LAYER_COUNT = (
    r"(num_|n_)(hidden_|encoder_|decoder_|global_)?layers?(_per_stack)?|(en|de)coder_layers"
    r"|depth|num_blocks"
)
#: A field that holds a positive integer takes the value of the first pattern that it matches.
_SIZES = {
    _LAYER_COUNT: LAYERS,
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*_group_vocab|ngram_vocab_size_base": VOCABULARY,
    r"(out_|backbone_)?hidden_size(_global)?|d_model|n_embd|(emb_|hidden_)?dim": WIDTH,
    r"embedding_(dim|size)|word_embed_proj_dim|lru_width|mamba_d_ssm|ple_embed_dim": WIDTH,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|dim_ff|[dn]_inner|mlp_dim": WIDTH,
    r"attention_hidden_size|(shape|pronunciation)_embed_dim": WIDTH,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r".*head_?dim|.*d_head|dim_head|d_kv|kv_channels|.*_lora_rank": HEAD,
    r".*state_size|mamba_d_state|(mamba_dt|time_step)_rank|(mamba_)?chunk_size": 16,
    r"indexer_kv_heads|topk_group|n_shared_experts|(mamba_)?expand|num_codebooks": 1,
    r".*(_heads?|query_groups)": HEADS,
    r"(mamba_)?n_groups|o_groups|n_group|num_expert_group|indexer_compress_ratio": 2,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": EXPERTS,
    r"first_k_dense_replace|num_dense_layers|.*_layer_offset": 1,
    r".*_layer_period|.*every_n_layers|.*sliding_window_pattern|num_kv_shared_layers": 2,
    r"moe_layer_end_index": LAYERS - 1,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size": WINDOW,
    r"local_attention|index_topk|indexer_budget": WINDOW,
    r"max_position_embeddings": 512,
    r"image_size|max_source_positions|max_length": IMAGE,
    r"mm_tokens_per_image": 4,
}
#: Some default configs leave these empty, though the model needs them.
_NEEDED = r"vocab_size|head_dim|.*(attention|key_value)_heads|n_.*_experts|.*_per_tok|indexer_.*"
#: These fields list the numbers of the layers of some kind.
_LAYER_NUMBERS = (
    r"(attn|hybrid|local)_layer_(ids|indices)|.*_(idxs|indexes)|(moe|cross_attention)_layers"
)

_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [10, 10, 12]}
#: What the names of the fields do not tell, by model type.
_EXCEPTIONS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "esm": {"position_embedding_type": "rotary", "mask_token_id": 3},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * (LAYERS // 2)},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2},
    "lfm2": {"layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "longcat_flash": {"head_dim": HEAD // 2, "num_layers": LAYERS // 2},
    "qwen2_5_vl_vision": {"window_size": IMAGE // 2},
    "qwen2_5_vl_text": {"rope_parameters": _ROTARY},
    "qwen2_vl_text": {"rope_parameters": _ROTARY},
    "qwen2_vl_vision": {"embed_dim": WIDTH},
    # It cannot pad `position_ids` to whole chunks.
    "reformer": {"local_attn_chunk_length": 256, "lsh_attn_chunk_length": 256},
    "swin": {"window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": None},
    "zaya": {"num_experts_per_tok": 1},
}


def _is(pattern, name):
    return re.fullmatch(pattern, name) is not None


def _settings(config, special_tokens):
    """The arguments that build a small config like this one."""
    names = [each.name for each in dataclasses.fields(config)]
    own = {name: vars(config).get(config.attribute_map.get(name, name)) for name in names}
    counts = [value for name, value in own.items() if _is(_LAYER_COUNT, name)]
    found = {}
    for name, value in own.items():
        if isinstance(value, transformers.PreTrainedConfig):
            found[name] = type(value)(**_settings(value, special_tokens))
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            found[name] = ("pad", "bos", "eos").index(name[:3])
        elif name == "forced_eos_token_id":
            found[name] = None
        elif _is(r".*_token_(id|index)", name) and isinstance(value, int):
            found[name] = special_tokens.setdefault(value, 3 + len(special_tokens))
        elif _is(_LAYER_NUMBERS, name):
            found[name] = list(range(1, LAYERS, 2))
        elif name in ("depths", "conv_dim"):  # One entry for each stage.
            found[name] = [2 if name == "depths" else HEAD] * len(value)
        elif isinstance(value, list | tuple) and len(value) in counts:  # One entry for each layer.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            kinds = [_size(name, each) or each for each in kinds]
            found[name] = list(itertools.islice(itertools.cycle(kinds), LAYERS))
        elif name in ("initializer_range", "init_std"):
            found[name] = WIDTH**-0.5
        elif name == "patch_size" and value == 14:
            found[name] = PATCH
        elif size := _size(name, value):
            found[name] = size
    if 0 < (own.get("num_key_value_heads") or 0) < (own.get("num_attention_heads") or 0):
        found["num_key_value_heads"] = HEADS // 2
    return found | copy.deepcopy(_EXCEPTIONS.get(config.model_type, {}))


def _size(name, value):
    if (type(value) is int and value > 0) or (value is None and _is(_NEEDED, name)):
        name = name.removesuffix("_per_layer") if "heads" in name else name
        return next((size for pattern, size in _SIZES.items() if _is(pattern, name)), None)
    return None


def build(models, name):
    """The model of this name in a mapping of `transformers`, in bf16, with seeded weights."""
    kind = models[transformers.CONFIG_MAPPING[name]]
    config = kind.config_class()
    settings = _settings(config, {})
    if models is transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        settings |= {flag: True for flag in ("is_decoder", "causal") if hasattr(config, flag)}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = kind._from_config(type(config)(**settings), dtype=torch.bfloat16)
    model.to(DEVICE).eval()  # A few models make their parameters on the CPU.
    for parameter in model.requires_grad_(False).parameters():
        # A bias, a gate or a layer scale that starts at zero would hide what it acts on.
        if parameter.is_floating_point() and (parameter == parameter.flatten()[:1].sum()).all():
            parameter += torch.randn_like(parameter) * 0.05
    return model
