"""From an image or a video as a row names it to upright RGB pixels.

`prepare` decodes each once, to check it, and keeps its hash, its size and a thumbnail.
"""

import base64
import binascii
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NotRequired, TypedDict

import PIL.Image
import pyarrow as pa

from vlmcore.config.fields import has_credentials, in_bucket, tidy_address
from vlmcore.data import limits, videos
from vlmcore.data.image_files import is_base64_image
from vlmcore.data.image_paths import locate, without_prefix
from vlmcore.data.likeness import look_of
from vlmcore.data.pixels import MAX_BYTES, Size, checked_picture, decode, padded
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Image, Row, Video
from vlmcore.data.stored_files import StoredFile, content_of, read_file
from vlmcore.data.values import quoted
from vlmcore.data.web import DownloadError, download
from vlmcore.errors import RowError, redact
from vlmcore.hashing import digest, digest_bytes
from vlmcore.store import buckets

_LONGEST_NAME = 8192  # a signed address takes a few thousand characters


class Clip(TypedDict):
    """A video's frames, as a prepared row describes them."""

    frames: int
    fps: float | None  # a list of frames has none
    stills: list[StoredFile] | None  # that list


class StoredImage(StoredFile):
    """An image, or with `clip` a video."""

    width: int  # the size that `load` gives it
    height: int
    clip: NotRequired[Clip | None]
    look: NotRequired[bytes | None]  # of an image, to find it again in another file
    # Only while it is prepared, for boxes: the size in its file, and that with its padding.
    frame: NotRequired[tuple[Size, Size]]


_FILE = [("path", pa.string()), ("content", pa.large_binary()), ("digest", pa.string())]
_CLIP = [("frames", pa.int32()), ("fps", pa.float64()), ("stills", pa.list_(pa.struct(_FILE)))]
_SIZE = [("width", pa.int32()), ("height", pa.int32())]
IMAGES_TYPE = pa.list_(
    pa.struct([*_FILE, *_SIZE, ("clip", pa.struct(_CLIP)), ("look", pa.binary())])
)
_Found = tuple[str, Size, Clip | None, bytes | None]  # a file's digest, size, length and look


@dataclass(frozen=True)
class ImageReader:
    """It finds, checks and measures a row's images and videos."""

    root: str | None
    allow_urls: bool
    shortest_side: int
    prefixes: tuple[str, ...] = ()  # the starts of paths that `root` replaces

    def read_all(self, row: Row, place: Place) -> list[StoredImage]:
        limits.require_at_most(len(row.images), limits.MAX_IMAGES, "images")
        limits.require_at_most(len(row.media) - len(row.images), limits.MAX_VIDEOS, "videos")
        return self._read_several(row.media, place)

    def read(self, media: Image | Video, place: Place) -> StoredImage:
        if isinstance(media.source, tuple):
            return self._read_stills(media.source, place)
        kind = "video" if isinstance(media, Video) else "image"
        source, path, content = media.source, None, None
        name = f"an embedded {kind}"
        if self.prefixes and isinstance(source, str):
            source = without_prefix(source, self.prefixes)
        if isinstance(source, bytes):
            content = source
        elif source[:5].lower() == "data:":
            content = _from_base64(source.partition(",")[2], f"the data URI of its {kind}")
        elif is_base64_image(source):
            content = _from_base64(source, "an image")
        elif len(source) > _LONGEST_NAME:
            raise RowError(f"its {kind} {quoted(source)} is no path, address or image in base64")
        elif source.lower().startswith(("http://", "https://")):
            name = f"{kind} {redact(source)!r}"
            content = self._download(source, name, place)
        elif address := self._address(source, place):
            content, name = _from_bucket(address, kind, place), f"{kind} {address!r}"
        else:
            path = locate(source, Path(self.root or place.file.path.parent), place.watched, kind)
        if path:
            found, size, clip, look = _inspect_file(
                path, kind, tuple(place.watched[str(path)] or ())
            )
        else:
            assert content is not None
            found, size, clip, look = _inspect(content, kind, name)
        width, height = padded(size)
        scale = max(1, self.shortest_side / min(width, height))
        return {
            "path": path and str(path),  # type: ignore[typeddict-item]
            "content": content,
            "digest": found,
            "width": round(width * scale),
            "height": round(height * scale),
            "clip": clip,
            "look": look,
            "frame": (size, (width, height)),
        }

    def _read_several(self, media: Sequence[Image | Video], place: Place) -> list[StoredImage]:
        found, size = [], 0
        for own in media:
            found.append(stored := self.read(own, place))
            stills = (clip := stored.get("clip")) and clip["stills"]
            size += sum(len(file["content"] or b"") for file in stills or [stored])
            limits.require_small("the sum of its images", size=size)
        return found

    def _read_stills(self, frames: Sequence[Image], place: Place) -> StoredImage:
        """They all take the size of the first."""
        limits.require_at_most(len(frames), limits.MAX_LISTED_FRAMES, "frames in a list")
        stills = self._read_several(frames, place)
        clip = Clip(frames=len(stills), fps=None, stills=list(stills))
        whole = digest([still["digest"] for still in stills])
        return stills[0] | {"content": None, "digest": whole, "clip": clip, "look": None}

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

    def _download(self, address: str, name: str, place: Place) -> bytes:
        if not self.allow_urls:
            raise RowError(f"{name} is a web address. Set data.allow_urls: true.")
        try:
            return download(address, MAX_BYTES)
        except DownloadError as error:
            place.try_again_next_time()
            raise RowError(f"{name} did not download: {error}") from None


def load(image: StoredImage) -> PIL.Image.Image:
    """Of a video, its first frame."""
    return load_frames(image, [0])[0]


def load_frames(image: StoredImage, indexes: Sequence[int]) -> list[PIL.Image.Image]:
    if not (clip := image.get("clip")):
        pictures: Iterable[PIL.Image.Image] = [decode(content_of(image))]
    elif stills := clip["stills"]:
        pictures = (decode(content_of(stills[index])) for index in indexes)
    else:
        pictures = videos.decode(content_of(image), indexes)
    size = image["width"], image["height"]
    return [picture.resize(size, PIL.Image.Resampling.BICUBIC) for picture in pictures]


def identities(images: list[StoredImage]) -> list[tuple[str | int, ...]]:
    """What a model sees of the images, for a row's key. A GIF may be an image or a video."""
    return [
        (x["digest"], x["width"], x["height"], *(["video"] if x.get("clip") else []))
        for x in images
    ]


def _inspect(content: bytes, kind: str, name: str) -> _Found:
    if not content:
        raise RowError(f"{name} is empty")
    if len(content) > MAX_BYTES:
        raise RowError(f"{name} is past the limit of {MAX_BYTES // 2**20} MiB")
    if kind == "image":
        picture = checked_picture(content, name)
        return digest_bytes(content), picture.size, None, look_of(picture)
    size, frames, fps = videos.checked(content, name)
    return digest_bytes(content), size, Clip(frames=frames, fps=fps, stills=None), None


@lru_cache(maxsize=4096)  # rows often share an image
def _inspect_file(path: Path, kind: str, _stamp: tuple[int, ...]) -> _Found:
    name = f"{kind} {str(path)!r}"
    try:
        content = read_file(path)
    except OSError as error:
        raise RowError(f"{name} cannot be read: {error.strerror}") from None
    return _inspect(content, kind, name)


def _from_bucket(address: str, kind: str, place: Place) -> bytes:
    """An outage is no fault of the row, so it fails the step and rejects nothing."""
    try:
        stored = buckets.find(address)
        place.watched[address] = stored.stamp if stored else None
        if stored is None:
            raise RowError(
                f"there is no {kind} at {address!r}. Set data.image_root to the folder where the "
                "rows' paths start."
            )
        if stored.size > MAX_BYTES:
            raise RowError(f"{kind} {address!r} is past the limit of {MAX_BYTES // 2**20} MiB")
        return buckets.read(address)
    except (buckets.RefusedError, FileNotFoundError) as error:
        place.watched.pop(address, None)
        place.try_again_next_time()
        raise RowError(f"{kind} {address!r} cannot be read: {error}") from None


def _from_base64(text: str, what: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except (binascii.Error, ValueError):
        raise RowError(f"{what} is not valid base64") from None
