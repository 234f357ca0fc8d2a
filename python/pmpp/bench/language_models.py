"""Language models of real shapes from `transformers`, with random weights."""

from typing import Any, NamedTuple

import torch

from pmpp.bench.machine import Machine


class Shape(NamedTuple):
    name: str
    model_type: str
    layers: int
    is_tied: bool
    sizes: dict[str, int]

    def build(self, machine: Machine, dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        fewest = self.sizes.get("full_attention_interval", 2)
        settings = {
            "num_hidden_layers": self.layers if machine.size(64) == 64 else fewest,
            "tie_word_embeddings": self.is_tied,
            "eos_token_id": None,
            **{key: machine.size(size) for key, size in self.sizes.items()},
        }
        config = AutoConfig.for_model(self.model_type, **{**settings, **changes})
        with torch.device(machine.device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _sizes(*sizes: int) -> dict[str, int]:
    keys = (
        "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    )
    return dict(zip(keys.split(), sizes, strict=True))


LLAMA = Shape("Llama-3.2-1B", "llama", 16, True, _sizes(128256, 2048, 8192, 32, 8, 64))
SMOLLM = Shape("10 layers of SmolLM2-135M", "llama", 10, True, _sizes(49152, 576, 1536, 9, 3, 64))
QWEN = Shape("Qwen2.5-7B", "qwen2", 28, False, _sizes(152064, 3584, 18944, 28, 4, 128))
QWEN3 = Shape("12 layers of Qwen3-8B", "qwen3", 12, False, _sizes(151936, 4096, 12288, 32, 8, 128))
GPT_OSS = Shape(
    "4 layers of gpt-oss-20b",
    "gpt_oss",
    4,
    False,
    _sizes(201088, 2880, 2880, 64, 8, 64) | {"num_local_experts": 32, "num_experts_per_tok": 4},
)
QWEN_MOE = Shape(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    4,  # Of 48.
    False,
    _sizes(151936, 2048, 6144, 32, 4, 128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)
QWEN3_5 = Shape(
    "12 layers of Qwen3.5-4B",
    "qwen3_5_text",
    12,
    True,
    _sizes(248320, 2560, 9216, 16, 4, 256)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
)
