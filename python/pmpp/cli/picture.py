"""Picture files, through Pillow."""

import io
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple, cast

from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from pmpp.cli.errors import CommandError, CommandFailed


class Picture(NamedTuple):
    #: Upright, and in mode RGB, or grey: L, I;16, I or F.
    image: Image.Image
    #: None if it is opaque everywhere.
    alpha: Image.Image | None
    dpi: tuple[float, ...] | None
    frames: int


class Format(NamedTuple):
    name: str
    #: The modes that it holds, besides L.
    modes: tuple[str, ...]
    options: dict[str, Any]


_JPEG = Format("JPEG", (), {"quality": 95})
_TIFF = Format("TIFF", ("LA", "I;16", "I", "F"), {})
#: Pillow writes more, but some of those resize the picture or clip its levels.
FORMATS = {
    ".png": Format("PNG", ("LA", "I;16"), {}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": Format("WEBP", ("LA",), {"lossless": True, "exact": True}),
    ".bmp": Format("BMP", (), {}),
    ".gif": Format("GIF", (), {}),
    ".pgm": Format("PPM", ("I;16",), {}),
}


def read(path: Path) -> Picture:
    try:
        with path.open("rb") as file, Image.open(file) as opened:
            return _decode(opened)
    except UnidentifiedImageError as error:
        raise CommandError(f"cannot read {path}: it is no picture that Pillow knows") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        reason = getattr(error, "strerror", None) or error
        raise CommandError(f"cannot read {path}: {reason}") from error


def encode(picture: Picture, path: Path) -> bytes:
    """A grey picture in the format that `path` names, as deep as that can hold."""
    kind, image, alpha = FORMATS[path.suffix.lower()], picture.image, picture.alpha
    if image.mode in ("I", "F") and image.mode not in kind.modes:
        raise CommandError(
            f"cannot write {path}: the picture has signed, 32-bit or float levels, whose range is "
            "unknown; write a .tif, which keeps them"
        )
    if alpha and "LA" not in kind.modes:
        alpha = None
        _warn("transparency is dropped; a .png would keep it")
    if image.mode == "I;16" and (alpha or image.mode not in kind.modes):
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
        _warn(f"16-bit levels are scaled to 8 bits, for {'alpha' if alpha else kind.name}")
    if alpha:
        image = Image.merge("LA", (image, alpha))
    image.info = {}  # What it inherited, such as a colour profile, may no longer be true.
    options = {**kind.options, "dpi": picture.dpi} if picture.dpi else kind.options
    content = io.BytesIO()
    try:
        image.save(content, kind.name, **options)
    except Exception as error:  # Mostly a side too long for the format, raised in many ways.
        size = f"{image.width}x{image.height}"
        raise CommandFailed(f"cannot write {size} pixels as {kind.name}: {error}") from error
    return content.getvalue()


def _decode(opened: Image.Image) -> Picture:
    frames, tags = getattr(opened, "n_frames", 1), getattr(opened, "tag_v2", {})
    deep = opened.mode.startswith(("I", "F"))
    narrowed = not deep and _has_16_bit_samples(opened, tags)
    _scale_transparent_grey(opened)
    sideways = _orientation(opened) in (5, 6, 7, 8)
    dpi = tuple(map(float, opened.info.get("dpi", ())))[:: -1 if sideways else 1]

    if tags and (kind := _misread_tiff(opened, tags)):
        raise ValueError(f"Pillow misreads a TIFF with {kind}; save it in another way")
    opened.info.pop("exif", None)  # Or Pillow would write it anew, which fails on odd tags.
    ImageOps.exif_transpose(opened, in_place=True)
    if narrowed:
        if isinstance(key := opened.info.get("transparency"), tuple):
            opened.info["transparency"] = tuple(level >> 8 for level in key)
        _warn("only the top 8 bits of its 16-bit channels are read")

    image, alpha = opened, None
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image, alpha = _grey_of_16_bits(image, tags)
    elif deep:
        image = image.copy()  # The file is about to be closed.
    else:
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
        if image.has_transparency_data:
            image = image.convert("RGBA")
            alpha = image.getchannel("A")
        image = image.getchannel(0) if grey and alpha else image.convert("L" if grey else "RGB")
    if alpha and alpha.getextrema() == (255, 255):
        alpha = None
    plausible = len(dpi) == 2 and all(1 < each < 2**16 for each in dpi)
    return Picture(image, alpha, dpi if plausible else None, frames)


def _scale_transparent_grey(opened: Image.Image) -> None:
    """Pillow stretches a PNG's levels of under 8 bits to 8, but not its transparent one."""
    if opened.format == "PNG" and isinstance(key := opened.info.get("transparency"), int):
        stored_as = cast(Any, opened).tile[0][3]
        top = {"1": 1, "L;2": 3, "L;4": 15}.get(stored_as, 255)
        if key <= top:
            opened.info["transparency"] = key * (255 // top)


def _orientation(opened: Image.Image) -> int | None:
    try:
        return opened.getexif().get(Tag.Orientation)
    except (SyntaxError, struct.error):
        if "exif" not in opened.info:  # A PNG's pixels are read on the way, and may be at fault.
            raise
        _warn("its EXIF data is damaged, so no rotation is read from it")
        return None


def _has_16_bit_samples(opened: Image.Image, tags: Any) -> bool:
    """Only the decoder's settings show it, since Pillow has no mode for such colour."""
    settings = [tile[3] for tile in getattr(opened, "tile", ())]
    if opened.format == "PPM":
        return any(isinstance(each, tuple) and each[-1] > 255 for each in settings)
    return 16 in tags.get(Tag.BitsPerSample, ()) or any(";16B" in str(each) for each in settings)


def _misread_tiff(opened: Image.Image, tags: Any) -> str | None:
    """The kind of TIFF that this is, if Pillow would give wrong levels for it with no error."""
    bits, kind = (tags.get(tag, (1,))[0] for tag in (Tag.BitsPerSample, Tag.SampleFormat))
    compressed = tags.get(Tag.Compression, 1) != 1
    planes = tags.get(Tag.PlanarConfiguration) == 2 and len(opened.getbands()) > 1
    if bits == 16 and planes and not compressed:
        return "uncompressed 16-bit colour in separate planes"
    if bits == 8 and kind == 2:
        return "signed 8-bit levels"
    if opened.mode in ("I", "F"):
        if compressed and tags.prefix == b"MM":
            return "compressed big-endian levels of this type"
        if tags.get(Tag.PhotometricInterpretation) == 0:
            return "inverted levels of this type"
        if kind == 1 and cast(int, opened.getextrema()[0]) < 0:
            return "levels of 2**31 and over"
    return None


def _grey_of_16_bits(image: Image.Image, tags: Any) -> tuple[Image.Image, Image.Image | None]:
    """Levels and alpha. Pillow leaves 12-bit and inverted levels as they were stored."""
    levels, alpha = image.convert("I"), None
    if (key := image.info.get("transparency")) is not None:
        alpha = levels.point([255 * (level != key) for level in range(2**16)], "L")
    scale, offset = 65535 / (2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1), 0
    if tags.get(Tag.PhotometricInterpretation) == 0:
        scale, offset = -scale, 65535
    return levels.point(lambda level: level * scale + offset + 0.5).convert("I;16"), alpha


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
