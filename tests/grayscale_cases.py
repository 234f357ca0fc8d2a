"""Seeded random grayscale calls, and an oracle in NumPy that shares no code with pmpp."""

import random
from typing import NamedTuple

import numpy as np
import torch
from support import Guarded, assert_same_bits

DTYPES = [torch.uint8, torch.uint16, torch.float16, torch.bfloat16, torch.float32, torch.float64]
STANDARDS = {torch.uint8: ["pillow", "opencv"], torch.uint16: ["opencv"], torch.float32: ["opencv"]}
_FIXED_POINT = {"pillow": ((19595, 38470, 7471), 16), "opencv": ((9798, 19235, 3735), 15)}


#: Each makes an image from a contiguous one of shape (frames, rows, width, 4).
LAYOUTS = {
    "interleaved": lambda x: x[..., :3].contiguous(),
    "rgba": lambda x: x,
    "rgb cut from rgba": lambda x: x[..., :3],
    "planar": lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1),
    "odd crop": lambda x: x[..., :3].contiguous()[:, 1:, 3:-4],
    "odd planar crop": lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1)[:, 1:, 3:-4],
    "one plane": lambda x: x[..., :1].contiguous(),
    "transposed": lambda x: x.transpose(1, 2),
}


def noise(shape, dtype):
    if dtype.is_floating_point:
        return (torch.rand(shape, dtype=torch.float64) * 320 - 32).to(dtype)
    return torch.randint(0, torch.iinfo(dtype).max + 1, shape).to(dtype)


def oracle(
    image, channel_dim=-1, keepdim=False, bgr=False, standard=None, weights=None, out_dtype=None
):
    real = np.float64 if image.dtype == torch.float64 else np.float32
    planes = image.cpu().double().movedim(channel_dim, 0).numpy()[:3]
    planes = planes[::-1] if bgr else planes
    if len(planes) == 1:
        grey = planes[0]
    elif standard in _FIXED_POINT and not image.is_floating_point():
        factors, shift = _FIXED_POINT[standard]
        total = sum(f * plane.astype(np.int64) for f, plane in zip(factors, planes, strict=True))
        grey = (total + (1 << shift - 1)) >> shift
    else:
        usual = (0.299, 0.587, 0.114) if standard == "opencv" else (0.2989, 0.587, 0.114)
        grey = real(-0.0)
        for weight, plane in zip(weights or usual, planes, strict=True):
            grey = (np.longdouble(real(weight)) * plane.astype(np.longdouble) + grey).astype(real)
        if standard == "torchvision" and not image.is_floating_point():
            grey = np.trunc(grey)
    dtype = out_dtype or image.dtype
    if not dtype.is_floating_point:
        grey = np.clip(np.rint(np.nan_to_num(grey)), 0, torch.iinfo(dtype).max)
    grey = torch.from_numpy(np.array(grey, dtype=np.float64)).to(dtype)
    return grey.unsqueeze(channel_dim) if keepdim else grey


class Case(NamedTuple):
    image: torch.Tensor
    options: dict
    out: Guarded

    def verify(self):
        expected = oracle(self.image, **self.options)
        if self.image.dtype == expected.dtype == torch.float64:  # NumPy has no exact fp64 fma.
            torch.testing.assert_close(self.out.tensor.cpu(), expected, rtol=0, atol=1e-12)
        else:
            assert_same_bits(self.out.tensor, expected)
        self.out.assert_intact()


def _strides(rng, shape, order, pads):
    """Strides that put the axes in `order`, slowest first, with gaps drawn from `pads`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] + rng.choice(pads.get(axis, [0]))
    return strides


def random_case(seed, device, dtypes=DTYPES):
    """Mostly the layouts that decoders and crops give; sometimes any strides at all."""
    rng = random.Random(seed)
    dtype = rng.choice([torch.uint8, rng.choice(dtypes), rng.choice(dtypes)])
    options = {"keepdim": rng.random() < 0.3, "bgr": rng.random() < 0.4}
    if rng.random() < 0.3:
        options["standard"] = rng.choice([*STANDARDS.get(dtype, []), "torchvision"])
    elif rng.random() < 0.3:
        options["weights"] = [rng.uniform(-0.5, 1.5) for _ in range(3)]
    if rng.random() < 0.3:
        options["out_dtype"] = rng.choice(dtypes)

    width = rng.choice([rng.randint(1, 40), rng.randint(64, 700), 16 * rng.randint(4, 40)])
    pixels = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))] + [width]
    rank = len(pixels)
    shape = [*pixels, rng.choice([3, 3, 3, 4, 4, 1])]
    order = list(range(rank))
    order.insert(rng.choice([rank, rank, rng.randrange(rank)]), rank)
    if rng.random() < 0.1:
        rng.shuffle(order)
    pads = dict.fromkeys(range(rank), rng.choice([[0], [0, 16], [0, 1, 3, 8]]))
    strides = _strides(rng, shape, order, pads | {rank: [0, 0, 0, 1]})
    if rng.random() < 0.1:
        strides[rng.randrange(rank + 1)] = 0
    offset = rng.choice([0, rng.randrange(16)])
    extent = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    image = noise((offset + extent,), dtype).to(device).as_strided(shape, strides, offset)
    channel_dim = rng.randrange(rank + 1)
    options["channel_dim"] = channel_dim - rng.choice([0, rank + 1])

    if options["keepdim"]:
        pixels.insert(channel_dim, 1)
    order = list(range(len(pixels)))
    if rng.random() < 0.1:
        rng.shuffle(order)
    pads = dict.fromkeys(order, rng.choice([[0], [0], [0, 1, 16]]))
    out = Guarded(
        pixels,
        options.get("out_dtype", dtype),
        device,
        strides=_strides(rng, pixels, order, pads),
        offset=rng.choice([0, 0, rng.randrange(16)]),
    )
    return Case(image.movedim(-1, channel_dim), options, out)
