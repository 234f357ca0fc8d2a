"""Vision and speech models of real shapes, with random weights. Each gives its result first."""

from typing import Any

import torch
from torch import nn

from pmpp.bench.machine import Machine


def _staged(machine: Machine, model_type: str, depths: list[int], widths: list[int]) -> Any:
    from transformers import AutoConfig, AutoModel

    sizes = {"depths": [*map(machine.size, depths)], "hidden_sizes": [*map(machine.size, widths)]}
    # ConvNeXt starts with blocks that add almost nothing, which would hide a wrong result.
    config = AutoConfig.for_model(model_type, **sizes, layer_scale_init_value=0.5)
    if machine.size(224) != 224:
        config.patch_size = 1
    with torch.device(machine.device):
        return AutoModel.from_config(config)


def resnet(machine: Machine) -> Any:
    return _staged(machine, "resnet", [3, 4, 6, 3], [256, 512, 1024, 2048])


def convnext(machine: Machine) -> Any:
    return _staged(machine, "convnext", [3, 3, 9, 3], [96, 192, 384, 768])


def whisper_encoder(machine: Machine) -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"d_model": 768, "encoder_ffn_dim": 3072, "num_mel_bins": 80}
    sizes |= {"encoder_layers": 12, "encoder_attention_heads": 12}
    settings: dict[str, Any] = {name: machine.size(size) for name, size in sizes.items()}
    with torch.device(machine.device):
        return WhisperEncoder(
            WhisperConfig(**settings, max_source_positions=machine.size(3000) // 2)
        )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.body = nn.Sequential()
        for width in inputs, outputs:
            norm = nn.GroupNorm(min(width, 32), width)
            self.body += nn.Sequential(norm, nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.skip(x) + self.body(x)


def unet_blocks(machine: Machine) -> Any:
    """The residual blocks of Stable Diffusion's UNet, down its three widths and up again."""
    narrow, middle, wide = map(machine.size, (320, 640, 1280))
    with torch.device(machine.device):
        model = nn.Sequential(nn.Conv2d(4, narrow, 3, padding=1), _Residual(narrow, narrow))
        for inputs, outputs in (narrow, middle), (middle, wide):
            model.append(nn.Conv2d(inputs, inputs, 3, stride=2, padding=1))
            model += nn.Sequential(_Residual(inputs, outputs), _Residual(outputs, outputs))
        for inputs, outputs in (wide, middle), (middle, narrow):
            model += nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(inputs, inputs, 3, 1, 1))
            model += nn.Sequential(_Residual(inputs, outputs), _Residual(outputs, outputs))
        return model.append(nn.Conv2d(narrow, 4, 3, padding=1))
