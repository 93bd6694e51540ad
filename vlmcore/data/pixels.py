"""From an image file's bytes to upright RGB pixels."""

import io
import math
import struct
import warnings
from contextlib import suppress

import numpy as np
import PIL.Image
from PIL import ImageOps, PngImagePlugin

from vlmcore.errors import RowError, describe

Size = tuple[int, int]  # width and height
MAX_PIXELS = 120_000_000
MAX_BYTES = 2**28
MAX_RATIO = 199  # one short of Qwen's limit, so that scaling an image up cannot round it past
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_NOT_IMAGES = {
    (b"ftyphei", b"ftypmif1"): "is HEIC, which Pillow cannot read. Convert it to JPEG",
    (b"version https://git-lfs",): "is a Git LFS pointer. Run `git lfs pull`",
}

# Pillow's 1 MiB refuses PNGs with the colour profiles and edit histories that editors write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)


def decode(content: bytes) -> PIL.Image.Image:
    """As a viewer shows it, and padded with white if it is too thin."""
    picture = _as_rgb(_open(content))
    if (size := padded(picture.size)) == picture.size:
        return picture
    canvas = PIL.Image.new("RGB", size, "white")
    canvas.paste(picture, ((size[0] - picture.width) // 2, (size[1] - picture.height) // 2))
    return canvas


def checked_picture(content: bytes, name: str) -> PIL.Image.Image:
    """Upright and without padding, once every pixel has proved readable."""
    try:
        picture = _open(content)
        shown = _as_rgb(picture)
    except PIL.Image.DecompressionBombError:
        raise RowError(f"{name} is past the limit of {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        known = (why for marks, why in _NOT_IMAGES.items() if any(m in content[:32] for m in marks))
        unknown = f"is damaged, or is none of {', '.join(_FORMATS)}"
        raise RowError(f"{name} {next(known, unknown)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RowError(f"{name} cannot be decoded: {describe(error)}") from None
    if picture.mode in ("I", "F") and picture.format == "TIFF":
        raise RowError(
            f"{name} has signed, 32-bit or floating-point pixels, which do not say what value is "
            "white. Save it with 8 or 16 bits."
        )
    return shown


def _open(content: bytes) -> PIL.Image.Image:
    # Pillow warns of its own lower limit on pixels, and of metadata that it passes over.
    with warnings.catch_warnings(action="ignore"):
        picture = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
        if math.prod(padded(picture.size)) > MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        picture.load()
        # It turns the image first. Only reading or rewriting a camera's faulty EXIF then fails.
        with suppress(SyntaxError, TypeError, ValueError, AttributeError, struct.error):
            ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # `convert` would clip 16 bits to white instead of scaling
        picture = PIL.Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture, canvas = picture.convert("RGBA"), PIL.Image.new("RGB", picture.size, "white")
    canvas.paste(picture, mask=picture.getchannel("A"))
    return canvas


def padded(size: Size) -> Size:
    """The size that `decode` gives an image of this size."""
    least = math.ceil(max(size) / MAX_RATIO)
    return max(size[0], least), max(size[1], least)
