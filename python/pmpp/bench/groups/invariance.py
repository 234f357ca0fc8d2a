"""Whole models in `pmpp.batch_invariant`, against the same models on plain torch."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import pmpp
from pmpp.bench.case import Case, Measurement, WrongResult, compare_norm
from pmpp.bench.groups.attention import SEVEN_SEQUENCES
from pmpp.bench.language_models import GPT_OSS, LLAMA, QWEN, Shape
from pmpp.bench.machine import Machine
from pmpp.bench.targets import Group, Memory, Speed

PROMPT, NEW_TOKENS = 64, 12
#: The relative error of a result that has passed through every layer in bf16.
TOLERANCE = 0.15

#: Gives a tensor by which the work is checked.
Work = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class ModeCase(Case):
    name: str
    #: A `Shape`, or anything else that builds a model.
    shape: Any
    batch: int
    work: Callable[[Machine, Any, int], Work]
    #: The share of plain torch's peak memory that the mode may take.
    memory: float = 1.1
    #: With -1 the median token is checked, since rounding sends a few to other experts.
    dim: int | None = None
    packages = ("transformers",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        work = self.work(machine, self.shape.build(machine).eval(), machine.size(self.batch))
        calls = {"auto": pmpp.batch_invariant()(work), "eager": work}
        check = partial(compare_norm, expected=work(), tolerance=TOLERANCE, dim=self.dim)
        if result.correct({"auto": calls["auto"]}, check):
            del check
            result.extra_bytes = {name: machine.extra_bytes(call) for name, call in calls.items()}
            result.allowed_bytes = int(self.memory * result.extra_bytes["eager"])
            result.timer = "wall"
            result.seconds = machine.timers.wall(
                dict.fromkeys(calls, work), around=lambda name: pmpp.batch_invariant(name == "auto")
            )


@dataclass(frozen=True)
class BatchingCase(Case):
    """Whole calls of `generate_batch`, which include making the cache."""

    name: str
    shape: Shape
    packages = ("transformers",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        model, lengths = self.shape.build(machine).eval(), random.Random(0)
        requests = [
            random_tokens(machine, model, 1, machine.size(lengths.randint(16, 1024)))[0].tolist()
            for _ in range(machine.size(64))
        ]
        new = machine.size(64) // (1 if machine.device == "cuda" else 8)
        # By default the cache takes nearly all memory, which on the CPU others need.
        settings = {} if machine.device == "cuda" else {"num_blocks": 64, "max_batch_tokens": 512}

        def first_scores(name: str) -> torch.Tensor:
            with pmpp.batch_invariant(name == "auto"):
                start = time.perf_counter()
                outputs = model.generate_batch(
                    requests,
                    GenerationConfig(max_new_tokens=new, eos_token_id=-1),
                    ContinuousBatchingConfig(return_logprobs=True, **settings),
                ).values()
                seconds[name] = min(time.perf_counter() - start, seconds.get(name, torch.inf))
            if [len(each.generated_tokens) for each in outputs] != [new] * len(requests):
                raise WrongResult("some requests failed")
            return torch.tensor([each.logprobs[0] for each in outputs])

        seconds: dict[str, float] = {}
        for _ in range(2):  # The first round also plans and compiles kernels.
            compare_norm(first_scores("auto"), first_scores("eager"), 0.02)
        result.timer, result.seconds = "wall", seconds


@dataclass(frozen=True)
class LongCase(Case):
    """A layer's forward and backward over 128k tokens, whose memory must be in proportion."""

    name: str
    is_packed: bool
    packages = ("transformers",)

    def measure(self, machine: Machine, result: Measurement) -> None:
        model = LLAMA.build(machine, num_hidden_layers=1, intermediate_size=64, vocab_size=64).model

        def step(length: int) -> None:
            at = torch.arange(length, device=machine.device)[None]
            extra = (
                {"position_ids": at % (length // 3)}
                if self.is_packed
                else {"attention_mask": at > 4}
            )
            model(at % 64, **extra, use_cache=False)[0].sum().backward()
            model.norm.weight.grad[0].item()  # Waits for the GPU.
            model.zero_grad()

        short = machine.size(1 << 14)
        with pmpp.batch_invariant():
            result.allowed_bytes = int(8.4 * machine.extra_bytes(partial(step, short)))
            result.extra_bytes = {"auto": machine.extra_bytes(partial(step, 8 * short))}
            start = time.perf_counter()  # One step is long enough to time by itself.
            step(8 * short)
            result.timer, result.seconds = "wall", {"auto": time.perf_counter() - start}


def random_tokens(machine: Machine, model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=machine.device)


def left_padding(machine: Machine, batch: int, length: int) -> torch.Tensor:
    """True at tokens. The first row is full, and the last is about half as long."""
    starts = torch.arange(batch, device=machine.device) * length // (2 * batch)
    return torch.arange(length, device=machine.device) >= starts[:, None]


def generate(machine: Machine, model: Any, batch: int) -> Work:
    length = machine.size(PROMPT)
    run = partial(
        model.generate,
        random_tokens(machine, model, batch, length),
        attention_mask=left_padding(machine, batch, length).long(),
        max_new_tokens=machine.size(NEW_TOKENS),
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return lambda: run().logits[0]


def prefill(machine: Machine, model: Any, batch: int, length: int = 2048) -> Work:
    tokens = random_tokens(machine, model, batch, machine.size(length))
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1).logits)


def _prefill_of_experts(machine: Machine, model: Any, batch: int) -> Work:
    """Is checked by the second layer's attention, which both kinds of mask and the experts reach.

    With random weights, rounding sends so many tokens to other experts that plain torch's own
    logits differ by a fifth between bf16 and fp32.
    """
    run, seen = prefill(machine, model, batch, 4096), []
    attention = model.model.layers[1].self_attn
    attention.register_forward_hook(lambda _, __, result: seen.append(result[0][:, -32:].clone()))

    def work() -> torch.Tensor:
        run()
        return seen.pop()

    return work


def train(machine: Machine, model: Any, batch: int, lengths: tuple[int, ...] = (1024,)) -> Work:
    """Several lengths are packed into each row."""
    positions = torch.cat([torch.arange(machine.size(n), device=machine.device) for n in lengths])
    tokens = random_tokens(machine, model.train(), batch, len(positions))
    packing = {"position_ids": positions[None]} if len(lengths) > 1 else {}

    def step() -> torch.Tensor:
        model(tokens, labels=tokens, use_cache=False, **packing).loss.backward()
        gradient = model.model.layers[0].mlp.up_proj.weight.grad
        model.zero_grad()
        return gradient

    return step


_SERVED = [(shape, batch) for shape in (LLAMA, QWEN) for batch in (1, 32)]
_MEMORY = Memory("110% of plain torch's peak")

GROUPS = [
    Group(
        "invariance-generate",
        f"Eager generate in the mode: {NEW_TOKENS} tokens after up to {PROMPT}, padded, bf16",
        [ModeCase(f"{s.name}, generate, batch {n}", s, n, generate) for s, n in _SERVED],
        [Speed("minimum", 1.0, "eager"), _MEMORY],
    ),
    Group(
        "invariance-prefill",
        "Prefill of 4x2048 tokens in the mode, bf16",
        [ModeCase(f"{shape.name}, prefill", shape, 4, prefill) for shape in (LLAMA, QWEN)],
        [Speed("minimum", 0.95, "eager"), _MEMORY],
    ),
    Group(
        "invariance-training",
        "Forward and backward of 4x1024 tokens in the mode, bf16",
        [ModeCase(f"{LLAMA.name}, training", LLAMA, 4, train)],
        [Speed("minimum", 0.97, "eager"), _MEMORY],
    ),
    Group(
        "invariance-training-packed",
        "The same for 8192 tokens that are packed from seven sequences",
        [
            ModeCase(
                f"{LLAMA.name}, packed training", LLAMA, 1, partial(train, lengths=SEVEN_SEQUENCES)
            )
        ],
        [Speed("minimum", 1.3, "eager"), _MEMORY],
    ),
    Group(
        "invariance-batching",
        "generate_batch in the mode: 64 tokens each for 64 requests of 16 to 1024, bf16",
        [BatchingCase(f"{LLAMA.name}, generate_batch", LLAMA)],
        [Speed("minimum", 1.3, "eager")],
    ),
    Group(
        "invariance-sinks",
        "Prefill of 4096 tokens in the mode, bf16, for a model whose default is eager attention",
        [ModeCase(f"{GPT_OSS.name}, prefill", GPT_OSS, 1, _prefill_of_experts, 0.99, -1)],
        [Speed("minimum", 1.5, "eager"), Memory("99% of plain torch's peak")],
    ),
    Group(
        "invariance-long",
        f"Forward and backward of 128k tokens in the mode, through one layer of {LLAMA.name}",
        [LongCase("128k tokens, padded", False), LongCase("128k tokens, packed", True)],
        [Memory("8.4 times the peak for an eighth of the tokens")],
    ),
]
