"""The models of the table, and the inputs of each kind of model."""

import inspect

import torch
import transformers
from support.invariance import DEVICE
from support.tiny_models import VOCABULARY
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trust.models import configs

CAUSAL, ENCODER, VISION, SPEECH, VISION_LANGUAGE = KINDS = (
    "causal",
    "encoder",
    "vision",
    "speech",
    "vision-language",
)
_NAMES = {
    CAUSAL: " ".join(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ENCODER: "albert bert deberta-v2 distilbert electra esm eurobert modernbert mpnet nomic_bert "
    "roberta t5",
    VISION: "beit clip_vision_model convnext dinov2 dinov3_vit mobilenet_v1 poolformer resnet "
    "segformer siglip_vision_model swin vit",
    SPEECH: "audio-spectrogram-transformer data2vec-audio hubert moonshine parakeet_encoder sew "
    "speech_to_text wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm whisper",
    VISION_LANGUAGE: "aya_vision gemma3 glm4v idefics3 internvl llava mistral3 qwen2_5_vl qwen2_vl "
    "qwen3_5 qwen3_vl smolvlm",
}
MODELS = [(kind, name) for kind, names in _NAMES.items() for name in names.split()]
#: The longest crosses a tile of keys, and two of them slide the window.
LENGTHS = (77, 151, 35) if DEVICE == "cuda" else (13, 19, 7)
#: The inputs whose second axis is time, and so is padded.
_IN_TIME = "input_ids", "input_values", "input_features", "token_type_ids", "mm_token_type_ids"


def build(kind, name):
    models = {
        CAUSAL: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        VISION_LANGUAGE: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }.get(kind, transformers.MODEL_MAPPING)
    model = configs.build(models, name)
    return model.get_encoder() if kind != CAUSAL and model.config.is_encoder_decoder else model


def takes(model, argument):
    return argument in inspect.signature(model.forward).parameters


def sample(kind, model, length):
    """One sample's inputs, as a batch of one."""
    if kind == VISION:
        return {"pixel_values": _noise(1, 3, configs.IMAGE, configs.IMAGE)}
    if kind == SPEECH:
        return {model.main_input_name: _sound(model, length)}
    tokens = torch.randint(configs.FIRST_WORD, VOCABULARY, (1, length), device=DEVICE)
    return _with_image(model, tokens) if kind == VISION_LANGUAGE else {"input_ids": tokens}


def _noise(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def _sound(model, length):
    config = model.config
    if hasattr(config, "max_length") and hasattr(config, "num_mel_bins"):  # A whole spectrogram.
        return _noise(1, config.max_length, config.num_mel_bins)
    if model.main_input_name == "input_values":
        return _noise(1, length * 320)
    if config.model_type == "whisper":  # It takes one length only, with time last.
        return _noise(1, config.num_mel_bins, 2 * config.max_source_positions)
    names = "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins"
    return _noise(1, 4 * length, next(getattr(config, x) for x in names if hasattr(config, x)))


def _with_image(model, tokens):
    """Puts an image's placeholders after the first token."""
    vision, side = model.config.vision_config, configs.IMAGE
    if takes(model, "image_grid_thw"):
        patches, size = side // vision.patch_size, vision.patch_size
        image = {
            "pixel_values": _noise(patches**2, 3 * vision.temporal_patch_size * size**2),
            "image_grid_thw": tokens.new_tensor([[1, patches, patches]]),
        }
    elif takes(model, "pixel_attention_mask"):
        image = {"pixel_values": _noise(1, 1, 3, side, side)}
    else:
        image = {"pixel_values": _noise(1, 3, side, side)}
        if vision.model_type == "pixtral":
            image["image_sizes"] = tokens.new_tensor([[side, side]])
    count = model.get_image_features(**image).pooler_output[0].shape[-2]
    placeholders = tokens.new_full((1, count), model.config.image_token_id)
    tokens = torch.cat([tokens[:, :1], placeholders, tokens[:, 1:]], 1)
    types = (tokens == model.config.image_token_id).long()
    marks = {name: types for name in ("token_type_ids", "mm_token_type_ids") if takes(model, name)}
    return {"input_ids": tokens, **image, **marks}


def length_of(sample):
    """None for a sample that has no time axis."""
    return next((sample[name].shape[1] for name in _IN_TIME if name in sample), None)


def extended(sample, tokens):
    """The sample with more text."""
    more = {name: tokens if name == "input_ids" else 0 * tokens for name in _IN_TIME}
    return {
        name: torch.cat([value, more[name][None]], 1) if name in more else value
        for name, value in sample.items()
    }


def collate(model, samples, side="right"):
    """A model's arguments for a batch. It has a mask only if it has padding."""
    lengths = [length_of(each) for each in samples]
    batch = {name: [each[name] for each in samples] for name in samples[0]}
    if len(set(lengths)) > 1:
        batch["attention_mask"] = [torch.ones(1, n, dtype=torch.int64) for n in lengths]
    for name, values in batch.items():
        if name in (*_IN_TIME, "attention_mask"):
            rows = [each[0] for each in values]
            values = [torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side)]
        batch[name] = _cast(torch.cat(values).to(DEVICE), model.dtype)
    # A model with a grid of patches works out positions of three axes itself.
    if "input_ids" in batch and takes(model, "position_ids") and "image_grid_thw" not in batch:
        mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch


def _cast(tensor, dtype):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
