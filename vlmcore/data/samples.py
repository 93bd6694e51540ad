"""Rows that are several files with one name: in a folder, or in a WebDataset `.tar` file."""

import io
import json
import os
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from vlmcore.data import limits
from vlmcore.data.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vlmcore.data.json_stream import UNPARSABLE, fault
from vlmcore.data.values import JSON, quoted
from vlmcore.encodings import SAVE_AS_UTF_8, as_text
from vlmcore.errors import RowError

_TEXTS = {"txt": "text", "text": "text", "caption": "text", "cls": "label"}
_AUDIO = dict.fromkeys(("wav", "mp3", "flac", "ogg", "m4a"), "audio")
_SHOWN = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e|notice|copying|classes)\b", re.IGNORECASE)
_LONGEST_HEADER = 2**20

Sample = dict[str, Any]
"""A row's files by their extensions: an image's path or bytes, and other files' bytes."""


def pairs_in(folder: Path) -> dict[str, list[str]]:
    """The names of a folder's images, `.txt` and `.json` files, by what precedes the extension."""
    found: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):  # noqa: PTH208
        stem, dot, extension = name.rpartition(".")
        if f".{extension.lower()}" in (*_SHOWN, ".txt", ".json") and name[0] != "." and dot:
            found.setdefault(stem, []).append(name)
    return {
        stem: names
        for stem, names in found.items()
        if _has(names, _SHOWN) or not _ABOUT_THE_FOLDER.match(stem)
    }


def has_pairs(folder: Path) -> bool:
    """Whether an image lies beside a `.txt` of the same name."""
    return any(
        _has(names, _SHOWN) and _has(names, (".txt",)) for names in pairs_in(folder).values()
    )


def has_images(folder: Path) -> bool:
    return any(_has(names, _SHOWN) for names in pairs_in(folder).values())


def read_folder(folder: Path) -> Iterator[Any]:
    """In one without any pair, each image is a row by itself."""
    if not has_pairs(folder):
        alone = (name for own in pairs_in(folder).values() for name in own if _has([name], _SHOWN))
        for name in alone:
            yield {"image" if _has([name], IMAGE_SUFFIXES) else "video": str(folder / name)}
        return
    for stem, names in pairs_in(folder).items():
        try:
            if not _has(names, _SHOWN):
                raise RowError(f"{quoted(names[0], 100)} has no image of the same name")
            if not _has(names, (".txt", ".json")):
                raise RowError(f"{quoted(names[0], 100)} has no .txt of the same name")
            files = {name[len(stem) + 1 :].lower(): _from_disk(folder / name) for name in names}
            yield _record(stem, files)
        except RowError as error:
            yield error


def read_tar(raw: Any) -> Iterator[Any]:
    """Nothing is unpacked. A member's size is checked before its bytes are read."""
    source, seen = _Bounded(raw), set()
    try:
        with tarfile.open(fileobj=source, mode="r:") as tar:  # type: ignore[call-overload]
            for key, members in groupby(_members(tar), lambda member: _split(member.name)[0]):
                if key in seen:
                    raise ValueError(
                        f"the files of {quoted(key, 100)} do not follow each other. Pack it with "
                        "`tar --sort=name`."
                    )
                seen.add(key)
                files = _from_tar(tar, source, key, members)
                try:
                    yield _record(key, files)
                except RowError as error:
                    yield error
    except (tarfile.TarError, RecursionError) as error:
        raise ValueError(f"it is damaged, or not a tar file ({error})") from None
    if source.last != bytes(tarfile.BLOCKSIZE):  # tarfile takes a broken header for the end
        raise ValueError(f"it is damaged or cut short after {len(seen):,} rows")


class _Bounded:
    """A tar file's bytes. tarfile would read an extended header of any size that it claims."""

    def __init__(self, raw: Any) -> None:
        self._raw, self.seek, self.tell = raw, raw.seek, raw.tell
        self.allowed, self.last = _LONGEST_HEADER, b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowed:
            raise ValueError(f"a header is past the limit of {_LONGEST_HEADER // 2**20} MiB")
        self.last = self._raw.read(size)
        return self.last


def _members(tar: Any) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # else it remembers every one
        limits.require_small(quoted(member.name, 100), size=member.size)
        name = member.name.rpartition("/")[2]
        is_about = _ABOUT_THE_FOLDER.match(name) and not name.lower().endswith(_SHOWN)
        if not member.isdir() and not name.startswith(".") and not is_about:
            yield member


def _from_tar(tar: Any, source: _Bounded, key: str, members: Iterator[tarfile.TarInfo]) -> Sample:
    files: Sample = {}
    size, row = 0, f"the row {quoted(key, 100)}"
    for count, member in enumerate(members, 1):
        size += member.size
        limits.require_small(row, size=size)
        if count > limits.MAX_ROW_FILES:
            raise ValueError(f"{row} is past the limit of {limits.MAX_ROW_FILES:,} files")
        if (extension := _split(member.name)[1]) in files:
            raise ValueError(f"it holds {quoted(member.name, 100)} twice")
        source.allowed = member.size + _LONGEST_HEADER
        files[extension] = tar.extractfile(member).read() if member.isreg() else None
        source.allowed = _LONGEST_HEADER
    return files


def _split(name: str) -> tuple[str, str]:
    """As WebDataset does: at the first dot of the file's own name."""
    folder, slash, own = name.rpartition("/")
    stem, _, extension = own.partition(".")
    return folder + slash + stem, extension.lower()


def _has(names: list[str], suffixes: tuple[str, ...]) -> bool:
    return any(name.lower().endswith(suffixes) for name in names)


def _from_disk(path: Path) -> str | bytes:
    if path.name.lower().endswith(_SHOWN):
        return str(path)
    try:
        limits.require_small(quoted(path.name, 100), characters=path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise RowError(f"{quoted(path.name, 100)} cannot be read: {error.strerror}") from None


def _record(key: str, files: Sample) -> dict[str, Any]:
    """The keys of its `.json`, its `.txt` as `text`, and its images and videos."""
    record: dict[str, Any] = {}
    images, videos = {}, []
    for extension, content in sorted(files.items(), key=lambda item: item[0] != "json"):
        name = quoted(f"{key}.{extension}", 100)
        if content is None:
            raise RowError(f"{name} is a link or a device. Pack the file itself.")
        if f".{extension}".endswith(IMAGE_SUFFIXES):
            images[extension] = content
        elif f".{extension}".endswith(VIDEO_SUFFIXES):
            videos.append(content)
        elif extension == "json":
            record |= _keys(_text(content, name), name)
        elif extension.rpartition(".")[2] in _TEXTS:
            record[_TEXTS.get(extension, extension.rpartition(".")[0])] = _text(content, name)
        else:
            record[_AUDIO.get(extension, extension)] = f"{len(content)} bytes"
    if videos:
        record["videos" if "videos" in record else "video"] = videos
    return record | _images(record, images) if images else record


def _images(record: dict[str, Any], images: dict[str, Any]) -> dict[str, Any]:
    """In the files' order, unless the `.json` names each of them."""
    key = "images" if "images" in record else "image"
    named = record.get(key)
    wanted = [_split(str(name))[1] for name in named] if isinstance(named, list) else []
    order = wanted if sorted(wanted) == sorted(images) else images
    return {key: [images[extension] for extension in order]}


def _text(content: bytes, name: str) -> str:
    limits.require_small(name, characters=len(content))
    try:
        return as_text(io.BufferedReader(io.BytesIO(content))).read().strip()
    except UnicodeError:
        raise RowError(f"{name} is not UTF-8. {SAVE_AS_UTF_8}") from None


def _keys(text: str, name: str) -> dict[str, Any]:
    limits.require_small(name, values=limits.count_values(text))
    try:
        value = JSON.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(f"{name} is {fault(error)} at line {error.lineno}") from None
    except (RecursionError, ValueError):
        raise RowError(f"{name}: {UNPARSABLE}") from None
    return value if isinstance(value, dict) else {"messages": value}
