"""`sample` in plain PyTorch: the Gumbel-max trick, among blocks of tokens and then within one.

Two levels need few random numbers, so the cost is little more than one reading of the logits.
"""

import math

import torch
from torch.nn import functional

from pmpp.problems.sample import BLOCK, UNIT

Tensor = torch.Tensor

_WORD = 0xFFFFFFFF


def philox(seeds: Tensor, steps: Tensor, index: Tensor) -> Tensor:
    """The first word of Philox4x32-10, with a seed as its key and (index, 0, step) as its counter.

    Each word of 32 bits is held in an int64.
    """
    k0, k1 = seeds & _WORD, seeds >> 32
    c0, c1, c2, c3 = index, torch.zeros_like(index), steps & _WORD, steps >> 32
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = (second >> 32 ^ c1 ^ k0) & _WORD, (first >> 32 ^ c3 ^ k1) & _WORD
        c1, c3, k0, k1 = second, first, k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0


def _gumbel(bits: Tensor) -> Tensor:
    """A small uniform number keeps all its bits in fp32, so those give the rare large values."""
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def _below_peak(x: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`(x - peak) / temperature`, which is 0 at the peak even if that is infinite, and the peak."""
    peak = x.amax(-1, keepdim=True)
    return (x - peak).div_(abs(temperature)).masked_fill_(x == peak, 0), peak.squeeze(-1)


def _draw(x: Tensor, noise: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's winner, and whether the row has one."""
    scaled, peak = _below_peak(x, temperature)
    return (scaled + noise).argmax(1), peak > -math.inf


def formula(logits: Tensor, seeds: Tensor, steps: Tensor, *, temperature: float) -> Tensor:
    rows, vocabulary = logits.shape
    width, count = min(vocabulary, BLOCK), (vocabulary + BLOCK - 1) // BLOCK
    padded = functional.pad(logits.float(), (0, count * width - vocabulary), value=-math.inf)
    blocks = padded.reshape(rows, count, width)
    scaled, peaks = _below_peak(blocks, temperature)
    # Such small weights count as zero anyway, and a CPU's `exp` is slow where it underflows.
    totals = scaled.clamp_(min=-30).exp_().div_(UNIT).long().sum(2).float() * UNIT

    index = torch.arange(width + count, device=logits.device)
    index = torch.where(index < width, index, index - width + BLOCK)
    noise = _gumbel(philox(seeds[:, None], steps[:, None], index))
    block, is_valid = _draw(peaks, totals.log() + noise[:, width:], temperature)
    chosen = blocks[torch.arange(rows, device=logits.device), block]
    token, _ = _draw(chosen, noise[:, :width], temperature)
    return torch.where(is_valid, block * BLOCK + token, -1)
