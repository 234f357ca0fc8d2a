"""Calls that between them use each op's Triton kernels, and every kind of kernel parameter."""

import sys
from pathlib import Path

import torch

import pmpp
from pmpp.catalog import ALL
from support.attention_backward import BAND

_OPS = {op.name: op for op in ALL}


def _call(name, *shapes, dtype=torch.float16, **options):
    """An entry of `shapes` is None, a shape, or a function of a maker of random tensors."""

    def make(device):
        def random(*shape):
            return torch.randn(shape).to(device, dtype)

        tensors = [x and (x(random) if callable(x) else random(*x)) for x in shapes]
        return _OPS[name], tensors, {**options, "backend": "triton"}

    return make


def _offsets(random):
    return torch.tensor([24, 24, 64], dtype=torch.int32, device=random(1).device)


def _integers(random):
    return (100 * random(3)).long()


def _mask(random):
    return random(1, 1, 1, 2100) > -1


def _extents(random):
    """Those of any bias of this shape, which hides no key."""
    return _OPS["_mask_extents"].formula(random(40, 40), None, **BAND)


_WEIGHTS, _HEADS = (3, 64, 64), (1, 2, 40, 32)
_BACKWARD = _HEADS, _HEADS, lambda random: random(1, 2, 40).float() + 5, *[_HEADS] * 3

#: By name, a function from a device to the op, its tensors and its options.
CALLS = {
    "vadd": _call("vadd", (7, 33), lambda random: random(34)[1:], alpha=0.375),
    "vadd of fp64": _call("vadd", (40,), (40,), dtype=torch.float64, alpha=0.1),
    "grayscale": _call("grayscale", (9, 40, 3)),
    "matmul with TMA": _call("matmul", (1024, 256), (256, 2048), (2048,)),
    "matmul, a batch with TMA": _call("matmul", (4, 512, 256), (4, 256, 1024)),
    "matmul, split K": _call("matmul", (8, 4096), (4096, 16), None, (8, 16)),
    "matmul, packed fp32": _call("matmul", (33, 65), (65, 40), dtype=torch.float32),
    "joined": _call("_joined_matmul", (16, 64), (64, 64), (64, 32), None, (64,), None, None),
    "grouped": _call("grouped_matmul", (64, 64), _WEIGHTS, _offsets),
    "over K": _call("_grouped_over_k", (40, 64), (64, 40), _offsets),
    "gated": _call("gated_matmul", (16, 64), (64, 64), (64, 64)),
    "gated with sums": _call("_gated_matmul_with_sums", (64, 64), _WEIGHTS, _WEIGHTS, _offsets),
    "mask extents": _call("_mask_extents", _mask),
    "attention, masked and split": _call(
        "_attention", (1, 4, 1, 32), (1, 2, 2100, 32), (1, 2, 2100, 32), _mask, scale=0.2
    ),
    "attention's gradients": _call("_attention_backward", *_BACKWARD, scale=0.2, softcap=3.0),
    "attention's mask gradient": _call(
        "_attention_mask_gradient", *_BACKWARD, (40, 40), _extents, scale=0.2
    ),
    "padding-invariant bmm": _call("_anchored_bmm", (2, 5, 20), (2, 20, 8)),
    "convolution, packed": _call("_convolution", (2, 3, 8, 8), (16, 3, 3, 3), (16,), padding=[1]),
    "convolution with TMA": _call("_convolution", (2, 64, 8, 8), (16, 64, 3, 3)),
    "causal convolution": _call("_causal_convolution", (2, 32, 5), (32, 4), first=4),
    "sample": _call("sample", (3, 2100), _integers, _integers, temperature=0.75),
    "scatter": _call("_scatter_sum", (9,), lambda random: (random(3) > 0).long(), (3,), dim=0),
    "batch norm": _call("_batch_norm", (2, 8, 4), (8,), lambda random: random(8).abs(), eps=0.25),
}


def python_files_run_by(function):
    """The names of pmpp's source files that run during `function()`."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(Path(frame.f_code.co_filename)))
    try:
        function()
    finally:
        sys.setprofile(None)
    package = Path(pmpp.__file__).parent
    return {path.name for path in files if package in path.parents or "triton_ops" in path.parts}
