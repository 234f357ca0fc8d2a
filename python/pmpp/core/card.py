"""The limits of a GPU that planning depends on."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    """A GPU, as far as the choice of a kernel goes."""

    #: Compute capability as one number: 90 is Hopper.
    arch: int
    num_sms: int
    #: Bytes of shared memory that one block may ask for.
    shared_memory: int
    l2_bytes: int


H100 = Card(arch=90, num_sms=132, shared_memory=232_448, l2_bytes=50 << 20)


@functools.cache
def card_of(device: torch.device) -> Card:
    """The card behind `device`. Triton's interpreter, on the CPU, plans as for an H100."""
    if device.type != "cuda":
        return H100
    found: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks some fields.
    return Card(
        arch=10 * found.major + found.minor,
        num_sms=found.multi_processor_count,
        shared_memory=found.shared_memory_per_block_optin,
        l2_bytes=found.L2_cache_size,
    )
