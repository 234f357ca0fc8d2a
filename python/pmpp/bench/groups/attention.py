"""torch's attention functions in the invariance mode, against the kernels that torch chooses."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.nn.functional import scaled_dot_product_attention

import pmpp
from pmpp.bench.case import Case, Measurement, compare
from pmpp.bench.kernel_case import SHORT_SECONDS, Function
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Speed, mean_and_floor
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


#: A row of 8192 tokens, as a trainer packs it.
SEVEN_SEQUENCES = (2900, 1731, 1200, 1024, 777, 400, 160)


@dataclass(frozen=True)
class TrainingCase(Case):
    """Causal attention with its gradients. Sequences of several lengths go to `varlen_attn`."""

    lengths: tuple[int, ...]
    heads: int
    key_heads: int
    size: int

    @property
    def is_packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def name(self) -> str:  # type: ignore[override]
        count, longest = len(self.lengths), max(self.lengths)
        sizes = f"{count} packed, of up to {longest}" if self.is_packed else f"{count}x{longest}"
        return (
            f"attention and gradients {sizes}, {self.heads}/{self.key_heads} heads of {self.size}"
        )

    def why_skipped(self, machine: Machine) -> str | None:
        if self.is_packed and machine.device != "cuda":
            return "torch's varlen_attn needs a GPU"
        return super().why_skipped(machine)

    def measure(self, machine: Machine, result: Measurement) -> None:
        lengths = [machine.size(each) for each in self.lengths[: machine.size(len(self.lengths))]]
        q, k, v, grad = (
            machine.values([sum(lengths), heads, self.size], torch.bfloat16).requires_grad_()
            for heads in (self.heads, self.key_heads, self.key_heads, self.heads)
        )
        attend = self._packed(lengths, q.device) if self.is_packed else partial(self._rows, lengths)

        def step() -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad(attend(q, k, v), (q, k, v), grad)

        def on_torch() -> tuple[torch.Tensor, ...]:
            with unrouted():
                return step()

        def check(found: tuple[torch.Tensor, ...]) -> None:
            for pair in zip(found, expected, strict=True):
                compare(*pair)

        calls, expected = {"auto": step, "eager": on_torch}, step()
        with pmpp.batch_invariant():
            if len(result.correct(calls, check)) == len(calls):
                result.timer, result.seconds = "cold", machine.timers.cold(calls, 0.025, 4_000_000)

    def _rows(self, lengths: list[int], *tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in tensors)
        is_grouped = self.heads != self.key_heads
        found = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)
        return found.transpose(1, 2).flatten(0, 1)

    def _packed(self, lengths: list[int], device: torch.device) -> Function:
        from torch.nn.attention.varlen import varlen_attn

        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        sizes = {"cu_seq_q": ends, "cu_seq_k": ends, "max_q": max(lengths), "max_k": max(lengths)}
        attend: Any = varlen_attn
        return partial(attend, **sizes, window_size=(-1, 0))


_PACKINGS = SEVEN_SEQUENCES, tuple(range(40, 480, 7)), (8000, 3000, 1500, 3884)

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
        mean_and_floor(1.0, 0.85),
    ),
    Group(
        "invariance-attention-long",
        "The same for decoding over 128k keys",
        [
            *(AttentionCase(batch, 1, 1 << 17, 32, 8) for batch in (1, 2, 4, 8)),
            AttentionCase(3, 1, 1 << 17, 28, 4),
            AttentionCase(4, 1, 1 << 17, 32, 8, 64),
        ],
        [Speed("minimum", 0.85, "eager")],
    ),
    Group(
        "invariance-attention-training",
        "Causal bf16 attention in the mode, forward and backward, against torch's default",
        [
            *(
                TrainingCase((length,) * (16384 // length), 2048 // size, 2048 // size, size)
                for size in (64, 128)
                for length in (512, 1024, 2048, 4096, 8192)
            ),
            TrainingCase((1024,) * 4, 32, 8, 64),  # Llama-3.2-1B
            TrainingCase((4096,), 28, 4, 128),  # Qwen2.5-7B
        ],
        mean_and_floor(0.8, 0.65),
    ),
    Group(
        "invariance-attention-packed",
        "The same on packed rows, against torch's varlen_attn",
        [TrainingCase(lengths, 32, 32, size) for size in (64, 128) for lengths in _PACKINGS],
        [Speed("geometric mean", 1.1, "eager")],
    ),
]
