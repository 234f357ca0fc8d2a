"""A few steps of GRPO, which reward words with no letter "e". Needs `transformers` and `peft`.

The sampler is compiled, with a static cache and left padding. The trainer is eager, with packed
rows, LoRA and checkpointing. In the mode the two agree on every token's probability, and the
weights are the same on every run and with any number of ranks:

    python examples/on_policy.py
    torchrun --nproc-per-node 2 examples/on_policy.py
"""

import argparse
import hashlib
import inspect
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import pmpp

Tensor = torch.Tensor

QUESTIONS = [
    "What is a cat?",
    "Tell me about a town that you would like to visit, and why.",
    "How do I boil an egg?",
    "Write a short story about a boy and his dog on a rainy day in autumn.",
    "Why is the sky blue?",
    "Give me some advice for my first day at a new job.",
    "Describe the moon.",
    "Explain to a child how a bicycle stays upright.",
]
CLIP = 0.2


class Answer(NamedTuple):
    tokens: list[int]
    #: The sampler's log-probability of each token.
    log_probs: list[float]


def log_probs_of(tokens: Tensor, logits: Tensor) -> Tensor:
    """The sampler and the trainer must share this formula too."""
    return logits.float().log_softmax(-1).gather(-1, tokens[:, None])[:, 0]


class Sampler:
    """Answers prompts of up to `width` tokens with up to `length`. An answer stops after `end`."""

    def __init__(self, model, width: int, length: int, end: int | None) -> None:
        self.model, self.width, self.length, self.end = model, width, length, end
        self.cache = StaticCache(config=model.config, max_cache_len=width + length)
        is_renamed = "cache" in inspect.signature(model.forward).parameters  # In newer releases.
        self.cache_name = "cache" if is_renamed else "past_key_values"
        self.decode = self.next_tokens
        if model.device.type == "cuda":  # On a CPU, compiling would take longer than it saves.
            self.decode = torch.compile(self.next_tokens, mode="reduce-overhead", fullgraph=True)

    def next_tokens(self, tokens: Tensor, positions: Tensor, mask: Tensor, seeds: Tensor):
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        inputs[self.cache_name] = self.cache
        logits = self.model(**inputs, use_cache=True, logits_to_keep=1).logits[:, -1]
        tokens = pmpp.sample(logits, seeds, positions[:, -1])
        return tokens[:, None], log_probs_of(tokens, logits)[:, None], positions[:, -1:] + 1

    @torch.no_grad()
    def __call__(self, prompts: list[list[int]], seeds: list[int]) -> list[Answer]:
        with self.model.device:
            tokens = torch.tensor([[0] * (self.width - len(each)) + each for each in prompts])
            pads = torch.tensor([[self.width - len(each)] for each in prompts])
            positions = (torch.arange(self.width) - pads).clamp(min=0)
            constants = torch.arange(self.width + self.length) >= pads, torch.tensor(seeds)
        self.model.eval()
        self.cache.reset()
        steps = []
        for forward in [self.next_tokens] + [self.decode] * (self.length - 1):
            # The next replay of a CUDA graph overwrites its results.
            tokens, log_probs, positions = map(torch.clone, forward(tokens, positions, *constants))
            steps.append((tokens, log_probs))
        answers = []
        rows = (torch.cat(each, 1).tolist() for each in zip(*steps, strict=True))
        for row, log_probs in zip(*rows, strict=True):
            length = row.index(self.end) + 1 if self.end in row else len(row)
            answers.append(Answer(row[:length], log_probs[:length]))
        return answers


def importance_ratios(model, prompt: list[int], answers: list[Answer]) -> Tensor:
    """The trainer's probability of each token over the sampler's, from one packed row."""
    tokens, positions, scored = [], [], []
    for answer in answers:
        sequence = prompt + answer.tokens
        scored += range(len(tokens) + len(prompt) - 1, len(tokens) + len(sequence) - 1)
        tokens += sequence
        positions += range(len(sequence))
    sampled = [each for answer in answers for each in answer.log_probs]
    with model.device:
        row, positions, scored, sampled = map(
            torch.tensor, ([tokens], [positions], scored, sampled)
        )
    logits = model(row, position_ids=positions, logits_to_keep=scored, use_cache=False).logits[0]
    return (log_probs_of(row[0, scored + 1], logits) - sampled).exp()


def clipped_loss(ratios: Tensor, answers: list[Answer], rewards: list[float]) -> Tensor:
    """An answer's advantage is its reward, compared with the other answers to the same prompt."""
    scores = torch.tensor(rewards, dtype=torch.float32)
    advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
    lengths = torch.tensor([len(answer.tokens) for answer in answers])
    advantages = advantages.repeat_interleave(lengths).to(ratios.device)
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def from_all_ranks(items: list) -> list:
    if not dist.is_initialized():
        return items
    gathered = [[]] * dist.get_world_size()
    dist.all_gather_object(gathered, items)
    return [item for each in gathered for item in each]


class Trainer:
    """Gives `model` an adapter. Each step samples `group` answers to each prompt, and learns."""

    def __init__(self, model, reward: Callable[[list[int]], float], group: int, **sizes) -> None:
        torch.manual_seed(0)  # For the adapter's first weights.
        self.model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32)).get_base_model()
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model.disable_input_require_grads()  # That hook would break the sampler's graph.
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=1e-3)
        self.sample, self.reward, self.group = Sampler(self.model, **sizes), reward, group

    def step(self, prompts: list[list[int]], number: int) -> tuple[list[Answer], Tensor]:
        """Returns all ranks' answers, and their tokens' importance ratios."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        own = range(rank * len(prompts) // ranks, (rank + 1) * len(prompts) // ranks)
        # An answer's seed is its number in the whole run, so it does not follow the rank.
        rows = range(own.start * self.group, own.stop * self.group)
        seeds = [number * len(prompts) * self.group + row for row in rows]
        answers = self.sample([prompts[row // self.group] for row in rows], seeds)

        # A gradient's bits follow its batch. So each prompt is a batch with a row of its own here,
        # the exchange only adds zeros to that row, and every rank sums the rows in the same order.
        sizes, all_ratios = [each.numel() for each in self.weights], []
        gradients = self.weights[0].new_zeros(len(prompts), sum(sizes))
        self.model.train()
        for place, index in enumerate(own):
            group = answers[place * self.group : (place + 1) * self.group]
            ratios = importance_ratios(self.model, prompts[index], group)
            loss = clipped_loss(ratios, group, [self.reward(each.tokens) for each in group])
            gradients[index] = parameters_to_vector(torch.autograd.grad(loss, self.weights))
            all_ratios.append(ratios.detach().cpu())
        if dist.is_initialized():
            dist.all_reduce(gradients)
        for weight, gradient in zip(self.weights, gradients.mean(0).split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)
        self.optimizer.step()
        return from_all_ranks(answers), torch.cat(from_all_ranks(all_ratios))


def digest(values: list) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def train(options: argparse.Namespace, device: torch.device, say: Callable[[str], None]) -> Tensor:
    """One whole run. Returns the adapter's last weights."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = QUESTIONS
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts, add_special_tokens=False).input_ids

    def reward(tokens: list[int]) -> float:
        words = tokenizer.decode(tokens, skip_special_tokens=True).lower().split()
        return sum("e" not in word for word in words) / max(len(words), 1)

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    sizes = {"width": max(map(len, prompts)), "length": options.tokens}
    trainer = Trainer(model, reward, options.group, **sizes, end=tokenizer.eos_token_id)
    for step in range(options.steps):
        taken = range(step * options.prompts, (step + 1) * options.prompts)
        answers, ratios = trainer.step([prompts[each % len(prompts)] for each in taken], step)
        tokens, log_probs = zip(*answers, strict=True)
        say(
            f"  step {step}: reward {sum(map(reward, tokens)) / len(tokens):.3f}, "
            f"tokens {digest(tokens)}, log-probabilities {digest(log_probs)}; "
            f"{int((ratios != 1).sum())} of {len(ratios)} ratios are not 1, "
            f"by up to {float((ratios - 1).abs().max()):.2g}"
        )
    return parameters_to_vector(trainer.weights).detach()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("model", nargs="?", default=default, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=4, help="in a step, over all ranks")
    parser.add_argument("--group", type=int, default=8, help="the answers to each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--mode", choices=["off", "on"], help="by default, one after the other")
    options = parser.parse_args()
    rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    for name, least in {"steps": 1, "prompts": ranks, "group": 2, "tokens": 1}.items():
        if (value := getattr(options, name)) < least:
            parser.error(f"--{name} is {value}; it must be at least {least}")

    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
    else:
        say("No GPU found: the mode leaves CPU tensors alone, so it will change nothing.")
    if ranks > 1:  # NCCL needs a GPU for each rank.
        dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

    for mode in [options.mode] if options.mode else ["off", "on"]:
        weights = []
        for run in 1, 2:
            say(f"Mode {mode}, run {run}:")
            with pmpp.batch_invariant(mode == "on"):
                weights.append(train(options, device, say))
        gaps = (weights[0] - weights[1]).abs()
        say(
            f"Mode {mode}: {int(gaps.count_nonzero())} of {len(gaps)} weights differ between the "
            f"runs, by up to {float(gaps.max()):.2g}; weights {digest(weights[1].tolist())}"
        )
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
