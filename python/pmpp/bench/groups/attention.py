"""`scaled_dot_product_attention` in the invariance mode, against the kernel that torch chooses."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch.nn.functional import scaled_dot_product_attention

import pmpp
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.kernel_case import SHORT_SECONDS, Function
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, mean_and_floor
from pmpp.core.unrouted import unrouted


@dataclass(frozen=True)
class AttentionCase(Case):
    batch: int
    queries: int
    keys: int
    heads: int = 32
    key_heads: int = 32
    size: int = 128
    #: "padded" is causal with left padding, and "static" also leaves half of the cache unused.
    mask: Literal["causal", "padded", "static", "encoder", "unmasked"] = "causal"

    @property
    def name(self) -> str:  # type: ignore[override]
        sizes = f"{self.batch}x{self.queries}x{self.keys}"
        return f"attention {sizes}, {self.heads}/{self.key_heads} heads of {self.size}, {self.mask}"

    def measure(self, machine: Machine, result: Measurement) -> None:
        batch, queries, keys = map(machine.size, (self.batch, self.queries, self.keys))
        q = machine.values([batch, queries, self.heads, self.size], torch.bfloat16).transpose(1, 2)
        k, v = (machine.values([batch, self.key_heads, keys, self.size], q.dtype) for _ in "kv")
        attend = partial(
            scaled_dot_product_attention,
            attn_mask=self._mask(batch, queries, keys, q.device),
            is_causal=self.mask == "causal" and queries > 1,
            enable_gqa=self.heads != self.key_heads,
        )

        def on_torch(*inputs: torch.Tensor) -> torch.Tensor:
            with unrouted():  # The timers count only the GPU's time.
                return attend(*inputs)

        functions: dict[str, Function] = {"auto": attend, "eager": on_torch}
        calls = {name: partial(function, q, k, v) for name, function in functions.items()}
        expected = attend(q, k, v)
        with pmpp.batch_invariant():
            if len(result.correct(calls, partial(compare, expected=expected))) < len(calls):
                return
            result.timer, result.seconds = "cold", machine.timers.cold(calls, 0.025)
            if result.seconds["eager"] < SHORT_SECONDS:
                result.timer, result.cold_seconds = "model", result.seconds
                result.seconds = machine.timers.model(functions, q, k, v, budget=0.0125)

    def _mask(
        self, batch: int, queries: int, keys: int, device: torch.device
    ) -> torch.Tensor | None:
        """As `transformers` builds it. The last sequence is about half as long as the first."""
        if self.mask in ("causal", "unmasked"):
            return None
        used = -(-keys // 2) if self.mask == "static" else keys
        at = torch.arange(keys, device=device).expand(batch, 1, queries, keys)
        padding = torch.arange(batch, device=device).view(-1, 1, 1, 1) * used // (2 * batch)
        if self.mask == "encoder":
            return at < keys - padding
        own = torch.arange(used - queries, used, device=device).view(-1, 1)
        return (at <= own) & (at >= padding) | (at == own)


GROUPS = [
    Group(
        "invariance-attention",
        "bf16 attention in the mode, by batch, queries and keys, against torch's default",
        [
            *(AttentionCase(1, 1, 1024), AttentionCase(1, 1, 8192), AttentionCase(32, 1, 1024)),
            *(AttentionCase(1, 4096, 4096), AttentionCase(8, 512, 512)),
            AttentionCase(4, 2048, 2048, 32, 8, 64),  # Llama-3.2-1B
            AttentionCase(1, 1, 300, 32, 8, 64),
            AttentionCase(8, 500, 500, 32, 32, 64, "padded"),
            AttentionCase(32, 1, 300, 32, 32, 64, "padded"),
            AttentionCase(4, 2048, 2048, 28, 4),  # Qwen2.5-7B
            AttentionCase(1, 1, 4000, 28, 4),
            AttentionCase(1, 1, 2048, 28, 28, 128, "static"),
            AttentionCase(32, 1, 2048, 28, 4, 128, "static"),
            AttentionCase(2, 2048, 2048, 8, 4, 256),  # Gemma 3
            AttentionCase(32, 128, 128, 12, 12, 64, "encoder"),  # BERT
            AttentionCase(64, 197, 197, 12, 12, 64, "unmasked"),  # ViT
        ],
        mean_and_floor(0.8, 0.6),
    ),
]
