"""Convert a picture to grey, on the GPU if there is one."""

import argparse
import warnings
from pathlib import Path

import torch

import pmpp
from pmpp.cli import health, output
from pmpp.cli.errors import CommandError
from pmpp.core import backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs Pillow. OUT is written whole or not at all."
    parser.add_argument("input", type=Path, metavar="IN", help="any picture that Pillow reads")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        required=True,
        help="its suffix picks the format: .png, .jpg, .tif, .webp, .bmp, .gif or .pgm",
    )
    parser.add_argument(
        "--standard",
        choices=("pillow", "opencv", "torchvision"),
        help="give exactly that library's grey levels",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        from PIL import Image

        from pmpp.cli import picture
    except ImportError as error:
        raise CommandError(f"it needs Pillow ({error}); run `pip install pillow`") from error

    source, target = arguments.input, arguments.output
    output.check_suffix(target, picture.FORMATS)
    output.check_writable(target)
    found = picture.read(source)
    if found.frames > 1:
        if target.exists() and target.samefile(source):
            raise CommandError(f"{source} has {found.frames} frames; replacing it would keep one")
        warnings.warn(f"only the first of {found.frames} frames is converted", stacklevel=1)
    if found.image.mode == "RGB":
        device, backend = _where()
        levels = torch.frombuffer(bytearray(found.image.tobytes()), dtype=torch.uint8)
        colour = levels.view(found.image.height, found.image.width, 3).to(device)
        grey = pmpp.grayscale(colour, standard=arguments.standard, backend=backend)
        found = found._replace(image=Image.fromarray(grey.cpu().numpy()))
    output.write(target, picture.encode(found, target))
    return 0


def _where() -> tuple[str, str]:
    """A device and a back end. All give the same levels, so the quickest to start is best."""
    if health.why_no_gpu():
        return "cpu", "torch"
    states = {"cuda": health.cuda(), "triton": health.triton()}
    if (named := backends.default_from_environment()) != "auto":
        if named in states and states[named].faults:
            raise CommandError(f"PMPP_BACKEND is {named!r}, but {states[named].faults[0]}")
        return "cuda", named
    for name, state in states.items():
        if not (state.faults or state.needs_build):
            return "cuda", name
    warnings.warn("using the CPU, since no GPU back end is ready; see `pmpp info`", stacklevel=1)
    return "cpu", "torch"
