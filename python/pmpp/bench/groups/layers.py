"""Convolutions and recurrent layers in the invariance mode, alone and in whole models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import pmpp
from pmpp.bench import vision_models
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.groups.invariance import ModeCase, Work, generate, prefill
from pmpp.bench.kernel_case import SHORT_SECONDS, Function
from pmpp.bench.language_models import QWEN3_5
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed, mean_and_floor
from pmpp.core.unrouted import unrouted

BF16 = torch.bfloat16


def _time(
    functions: dict[str, Function], machine: Machine, result: Measurement, *operands: torch.Tensor
) -> None:
    """The last function is the peer, whose result the first must have."""
    calls = {name: partial(function, *operands) for name, function in functions.items()}
    *_, peer = calls
    if len(result.correct(calls, partial(compare, expected=calls[peer]()))) == len(calls):
        result.timer, result.seconds = "cold", machine.timers.cold(calls, 0.025)
        if result.seconds[peer] < SHORT_SECONDS:
            result.timer, result.cold_seconds = "model", result.seconds
            result.seconds = machine.timers.model(functions, *operands, budget=0.0125)


@dataclass(frozen=True)
class ConvolutionCase(Case):
    batch: int
    channels: int
    side: int
    filters: int
    taps: int
    stride: int
    layout: torch.memory_format

    @property
    def name(self) -> str:  # type: ignore[override]
        sizes = f"{self.batch}x{self.channels}x{self.side} to {self.filters}"
        layout = "NCHW" if self.layout == torch.contiguous_format else "channels-last"
        return f"convolution {sizes}, {self.taps}x{self.taps} by {self.stride}, {layout}"

    def measure(self, machine: Machine, result: Measurement) -> None:
        x = machine.random(self.batch, self.channels, self.side, self.side, dtype=BF16)
        weight = machine.random(self.filters, self.channels, self.taps, self.taps, dtype=BF16)
        convolve = partial(functional.conv2d, stride=self.stride, padding=self.taps // 2)

        def on_torch(*inputs: torch.Tensor) -> torch.Tensor:
            with unrouted():  # The timers count only the GPU's time.
                return convolve(*inputs)

        operands = (each.contiguous(memory_format=self.layout) for each in (x, weight))
        may_race = torch.backends.cudnn.flags(enabled=True, deterministic=False)
        with pmpp.batch_invariant(), may_race:
            _time({"auto": convolve, "eager": on_torch}, machine, result, *operands)


@dataclass(frozen=True)
class DeltaRuleCase(Case):
    batch: int
    tokens: int
    packages = ("fla",)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"delta rule {self.batch}x{self.tokens}, 32 heads of 128"

    def measure(self, machine: Machine, result: Measurement) -> None:
        from fla.ops import gated_delta_rule as fla

        q, k, v = (machine.random(self.batch, self.tokens, 32, 128, dtype=BF16) for _ in "qkv")
        g = functional.logsigmoid(machine.values([*q.shape[:3]], torch.float32) + 3)
        beta = machine.values([*q.shape[:3]], BF16).sigmoid()
        state = machine.random(self.batch, 32, 128, 128, dtype=torch.float32)
        # Its chunked kernel is the faster for prefill, and its recurrent one for decode.
        rule = (
            fla.chunk_gated_delta_rule if self.tokens > 1 else fla.fused_recurrent_gated_delta_rule
        )
        peer = partial(rule, g=g, beta=beta, output_final_state=True, use_qk_l2norm_in_kernel=True)
        ours = partial(torch.ops.pmpp._linear_attention, scale=q.shape[3] ** -0.5, normalize=True)
        functions: dict[str, Function] = {
            "auto": lambda q, state: ours(q, k, v, g[..., None], beta, state)[0],
            "fla": lambda q, state: peer(q, k, v, initial_state=state)[0],
        }
        _time(functions, machine, result, q, state)


class Encoder(NamedTuple):
    name: str
    build: Callable[[Machine], Any]
    #: A full batch's shape.
    shape: tuple[int, ...]

    def case(self, batch: int) -> ModeCase:
        def work(machine: Machine, model: Any, batch: int) -> Work:
            x = machine.values([batch, *map(machine.size, self.shape[1:])], BF16)
            model.to(machine.device, BF16)
            return torch.no_grad()(lambda: model(x)[0])

        return ModeCase(f"{self.name}, batch {batch}", self, batch, work)


_ENCODERS = (
    Encoder("ResNet-50", vision_models.resnet, (64, 3, 224, 224)),
    Encoder("ConvNeXt-T", vision_models.convnext, (64, 3, 224, 224)),
    Encoder("Whisper-small's encoder", vision_models.whisper_encoder, (16, 80, 3000)),
    Encoder("a diffusion UNet's blocks", vision_models.unet_blocks, (8, 4, 64, 64)),
)
#: Batch, channels, side, filters, taps and stride.
_CONVOLUTIONS = (
    *((64, 3, 224, 64, 7, 2), (64, 64, 56, 64, 3, 1), (64, 256, 14, 256, 3, 1)),
    *((1, 256, 14, 256, 3, 1), (4, 320, 64, 320, 3, 1), (4, 1280, 16, 1280, 3, 1)),
    (1, 128, 512, 128, 3, 1),
)
_LAYOUTS = torch.contiguous_format, torch.channels_last

GROUPS = [
    Group(
        "invariance-vision",
        "Vision and speech models in the mode, bf16",
        [each.case(batch) for each in _ENCODERS for batch in (1, each.shape[0])],
        mean_and_floor(0.95, 0.85),
    ),
    Group(
        "invariance-convolution",
        "bf16 convolutions in the mode, by batch, channels and side, against cuDNN",
        [ConvolutionCase(*sizes, layout) for sizes in _CONVOLUTIONS for layout in _LAYOUTS],
        mean_and_floor(0.85, 0.6),
    ),
    Group(
        "invariance-recurrent",
        "A model with linear attention in the mode, against transformers as installed, bf16",
        [
            ModeCase(f"{QWEN3_5.name}, prefill", QWEN3_5, 4, prefill),
            ModeCase(f"{QWEN3_5.name}, generate, batch 1", QWEN3_5, 1, generate),
            ModeCase(f"{QWEN3_5.name}, generate, batch 32", QWEN3_5, 32, generate),
        ],
        [Speed("minimum", 1.3, "eager")],
    ),
    Group(
        "invariance-delta-prefill",
        "The gated delta rule in prefill, bf16, against fla",
        [DeltaRuleCase(4, 2048), DeltaRuleCase(1, 8192)],
        [Speed("minimum", 0.4, "fla")],
    ),
    Group(
        "invariance-delta-decode",
        "The gated delta rule in decode, bf16, against fla",
        [DeltaRuleCase(1, 1), DeltaRuleCase(64, 1)],
        [Speed("minimum", 0.9, "fla")],
    ),
]
