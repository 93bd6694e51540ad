"""From an image as a row names it to upright RGB pixels.

`prepare` decodes each image once, to check it, and keeps its hash and size but no pixels.
"""

import base64
import binascii
import io
import math
import time
import warnings
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import TypedDict
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import numpy as np
import PIL.Image
import pyarrow as pa
from PIL import ImageOps
from qwen_vl_utils.vision_process import MAX_RATIO, to_rgb

from vlmcore.config.fields import has_credentials, in_bucket, tidy_address
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Image, Row
from vlmcore.errors import RowError, RunError, redact
from vlmcore.hashing import digest_bytes
from vlmcore.store import buckets
from vlmcore.store.root import stamp

MAX_PIXELS = 120_000_000
MAX_BYTES = 2**28
MAX_IMAGES = 256
DOWNLOAD_SECONDS = 60
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")


class StoredImage(TypedDict):
    path: str | None
    content: bytes | None  # of an image that has no file of its own
    digest: str
    width: int  # the size that `load` gives it
    height: int


IMAGES_TYPE = pa.list_(
    pa.struct(
        [
            *(("path", pa.string()), ("content", pa.large_binary()), ("digest", pa.string())),
            *(("width", pa.int32()), ("height", pa.int32())),
        ]
    )
)


@dataclass(frozen=True)
class ImageReader:
    root: str | None
    allow_urls: bool
    shortest_side: int

    def read_all(self, row: Row, place: Place) -> list[StoredImage]:
        if len(row.images) > MAX_IMAGES:
            raise RowError(f"it has {len(row.images)} images, past the limit of {MAX_IMAGES}")
        return [self.read(image, place) for image in row.images]

    def read(self, image: Image, place: Place) -> StoredImage:
        source, path, content = image.source, None, None
        name = "an embedded image"
        if isinstance(source, bytes):
            content = source
        elif source.lower().startswith("data:"):
            content = _from_data_uri(source)
        elif source.lower().startswith(("http://", "https://")):
            content, name = self._download(source, place), f"image {redact(source)!r}"
        elif address := self._address(source, place):
            content, name = _from_bucket(address, place), f"image {address!r}"
        else:
            path = self._locate(source, place)
        if path:
            digest, size = _inspect_file(path, tuple(place.watched[str(path)] or ()))
        else:
            assert content is not None
            digest, size = _inspect(content, name)
        width, height = _within_ratio(size)
        scale = max(1, self.shortest_side / min(width, height))
        return {
            "path": path and str(path),  # type: ignore[typeddict-item]
            "content": content,
            "digest": digest,
            "width": round(width * scale),
            "height": round(height * scale),
        }

    def _address(self, name: str, place: Place) -> str | None:
        """Where the image is, if that is in a bucket."""
        if in_bucket(name):
            if has_credentials(name):
                raise RowError("an image's address may hold only a bucket and a path")
            return tidy_address(name)
        root = self.root or place.file.folder
        if in_bucket(root) and not name.lower().startswith(("/", "file://")):
            return tidy_address(f"{root}/{name}")
        return None

    def _locate(self, name: str, place: Place) -> Path:
        if name.lower().startswith("file://"):
            name = unquote(name[len("file://") :].removeprefix("localhost"))
        root = Path(self.root) if self.root else place.file.path.parent
        path = root / name.replace("\\", "/")
        place.watched[str(path)] = stamp(path)
        if place.watched[str(path)] is None or not path.is_file():
            raise RowError(
                f"there is no image at {str(path)!r}. Set data.image_root to the folder where "
                f"{name!r} starts{_where_else(root, path.name)}"
            )
        return path

    def _download(self, address: str, place: Place) -> bytes:
        if not self.allow_urls:
            raise RowError(
                f"image {redact(address)!r} is a web address. Set data.allow_urls: true."
            )
        deadline, content = time.monotonic() + DOWNLOAD_SECONDS, bytearray()
        try:
            with urlopen(address, timeout=DOWNLOAD_SECONDS) as response:
                while len(content) <= MAX_BYTES and (chunk := response.read1(2**20)):
                    content += chunk
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took over {DOWNLOAD_SECONDS} s")
        except (OSError, ValueError, HTTPException) as error:
            place.try_again_next_time()
            # The library's own message can repeat a password that the address holds.
            cause = type(error).__name__ if urlsplit(address).password else error
            raise RowError(f"image {redact(address)!r} did not download: {cause}") from None
        return bytes(content)


def load(image: StoredImage) -> PIL.Image.Image:
    content = image["content"]
    if content is None:
        path = Path(str(image["path"]))
        content = path.read_bytes() if path.is_file() else b""
        if digest_bytes(content) != image["digest"]:
            raise RunError(f"{path} changed or vanished after prepare. Use `vlmflow run` again.")
    picture = _decode(content)
    if (padded := _within_ratio(picture.size)) != picture.size:
        canvas = PIL.Image.new("RGB", padded, "white")
        canvas.paste(picture, ((padded[0] - picture.width) // 2, (padded[1] - picture.height) // 2))
        picture = canvas
    return picture.resize((image["width"], image["height"]), PIL.Image.Resampling.BICUBIC)


def identities(images: list[StoredImage]) -> list[tuple[str, int, int]]:
    """What a model sees of the images, for a row's key."""
    return [(image["digest"], image["width"], image["height"]) for image in images]


def _decode(content: bytes) -> PIL.Image.Image:
    """As a viewer shows it."""
    with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
        picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    if picture.width * picture.height > MAX_PIXELS:
        raise PIL.Image.DecompressionBombError
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # `convert` would clip 16 bits to white instead of scaling
        picture = PIL.Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    return to_rgb(picture.convert("RGBA") if picture.has_transparency_data else picture)


def _inspect(content: bytes, name: str) -> tuple[str, tuple[int, int]]:
    if not content:
        raise RowError(f"{name} is empty")
    if len(content) > MAX_BYTES:
        raise RowError(f"{name} is past the limit of {MAX_BYTES // 2**20} MiB")
    try:
        return digest_bytes(content), _decode(content).size
    except PIL.Image.DecompressionBombError:
        raise RowError(f"{name} is past the limit of {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise RowError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RowError(f"{name} cannot be decoded: {error}") from None


@lru_cache(maxsize=4096)  # rows often share an image
def _inspect_file(path: Path, _stamp: tuple[int, ...]) -> tuple[str, tuple[int, int]]:
    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_BYTES) + 1)
    except OSError as error:
        raise RowError(f"image {str(path)!r} cannot be read: {error.strerror}") from None
    return _inspect(content, f"image {str(path)!r}")


def _from_bucket(address: str, place: Place) -> bytes:
    """An outage is no fault of the row, so it fails the step and rejects nothing."""
    try:
        stored = buckets.find(address)
        place.watched[address] = stored.stamp if stored else None
        if stored is None:
            raise RowError(
                f"there is no image at {address!r}. Set data.image_root to the folder where the "
                "rows' paths start."
            )
        if stored.size > MAX_BYTES:
            raise RowError(f"image {address!r} is past the limit of {MAX_BYTES // 2**20} MiB")
        return buckets.read(address)
    except (buckets.RefusedError, FileNotFoundError) as error:
        place.watched.pop(address, None)
        place.try_again_next_time()
        raise RowError(f"image {address!r} cannot be read: {error}") from None


def _from_data_uri(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(",")[2] + "==")
    except (binascii.Error, ValueError):
        raise RowError("an image's data URI is not valid base64") from None


def _within_ratio(size: tuple[int, int]) -> tuple[int, int]:
    """One short of Qwen's limit, so that scaling the result up cannot round it past."""
    if max(size) / min(size) <= MAX_RATIO - 1:
        return size
    least = math.ceil(max(size) / (MAX_RATIO - 1))
    return max(size[0], least), max(size[1], least)


def _where_else(root: Path, name: str) -> str:
    for folder in _folders_near(root):
        if stamp(folder / name):
            return f". A file of that name is in {str(folder)!r}."
    return "."


@lru_cache(maxsize=16)
def _folders_near(root: Path) -> list[Path]:
    return [root, *sorted(root.glob("*/"))[:50], root.parent]
