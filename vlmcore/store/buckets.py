"""Object storage through fsspec, by whole addresses such as `s3://bucket/folder/file`.

Credentials are the libraries' business: they find them in the environment or in their own files.
A missing object raises `FileNotFoundError`, a refusal `RefusedError`, and all else `OutageError`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmcore.errors import InputError, RunError, describe
from vlmcore.hashing import seed_from

_PACKAGES = {"s3": "s3fs (the extra `s3`)", "gs": "gcsfs", "oss": "ossfs"}
_VERSION_FIELDS = ("etag", "generation", "lastmodified", "updated", "mtime")
_WORTH_LISTING = 1000  # one request lists this many objects
_REQUESTS_AT_ONCE = 16


class RefusedError(InputError):
    """A bucket that cannot be used as this machine is set up."""


class OutageError(RunError):
    """A bucket that did not answer, and may later."""


@dataclass(frozen=True)
class Stored:
    """An object in a bucket, and what tells its versions apart."""

    address: str
    size: int
    version: int  # changes when the object is written

    @property
    def stamp(self) -> list[int]:
        return [self.size, self.version]


def find(address: str) -> Stored | None:
    """The object at `address`. A folder is none."""
    with suppress(FileNotFoundError), _using(address) as files:
        return next(_objects(address, [files.info(address)]), None)
    return None


def list_folder(folder: str, deep: bool = False) -> dict[str, Stored]:
    """The objects in a folder, by their paths from it."""
    with suppress(FileNotFoundError), _using(folder) as files:
        infos = files.find(folder, detail=True).values() if deep else files.ls(folder, detail=True)
        inside = (item for item in _objects(folder, infos) if item.address.startswith(f"{folder}/"))
        return {item.address.removeprefix(f"{folder}/"): item for item in inside}
    return {}


def match(pattern: str) -> list[Stored]:
    with suppress(FileNotFoundError), _using(pattern) as files:
        return list(_objects(pattern, files.glob(pattern, detail=True).values()))
    return []


def stamps(addresses: Iterable[str]) -> dict[str, list[int] | None]:
    """What changes when each object is written, in as few requests as is plain."""
    by_folder: dict[str, list[str]] = {}
    for address in addresses:
        by_folder.setdefault(address.rpartition("/")[0], []).append(address)
    found: dict[str, Stored | None] = {}
    scattered = []
    for folder, inside in by_folder.items():
        if len(inside) < _WORTH_LISTING:
            scattered += inside
        else:
            listed = {item.address: item for item in list_folder(folder).values()}
            found |= {address: listed.get(address) for address in inside}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        found.update(zip(scattered, threads.map(find, scattered), strict=True))
    return {address: item.stamp if item else None for address, item in found.items()}


def read(address: str) -> bytes:
    with _using(address) as files:
        return files.cat_file(address)


def write(address: str, content: bytes) -> None:
    with _using(address) as files:
        files.pipe_file(address, content)


def download(address: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _using(address) as files:
        files.get_file(address, str(path))


def upload(path: Path, address: str) -> None:
    """Returns once the bucket says that it holds as many bytes as the file."""
    with _using(address) as files:
        files.put_file(str(path), address)
    if (stored := find(address)) is None or stored.size != path.stat().st_size:
        raise OutageError(f"{address} did not arrive whole")


def delete(address: str) -> None:
    with suppress(FileNotFoundError), _using(address) as files:
        files.rm_file(address)


def _objects(near: str, infos: Iterable[dict[str, Any]]) -> Iterator[Stored]:
    scheme = near.partition("://")[0]
    for info in infos:
        name = info["name"].lstrip("/")
        # These are folder markers, and names that would lead out of a download's folder.
        if info["type"] == "file" and not {"", ".", ".."} & set(name.split("/")):
            fields = {key.lower(): value for key, value in info.items()}
            version = next((fields[key] for key in _VERSION_FIELDS if fields.get(key)), "")
            yield Stored(f"{scheme}://{name}", info["size"], seed_from(str(version).strip('"')))


@contextmanager
def _using(address: str) -> Iterator[Any]:
    files = _file_system(address.partition("://")[0])
    try:
        yield files
    except FileNotFoundError:
        raise
    except Exception as error:  # each library has errors of its own
        cause = _without_secrets(describe(error))
        kind = type(error).__name__
        if isinstance(error, PermissionError) or "Credentials" in kind or "Validation" in kind:
            raise RefusedError(f"{address} was refused: {cause}") from None
        raise OutageError(f"{address} could not be reached: {cause}") from None


def _file_system(scheme: str) -> Any:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme == "s3":  # s3fs retries too, and together they would take minutes to give up
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"max_attempts": 1}, "read_timeout": 60} | own
    try:
        return fsspec.filesystem(scheme, **options)
    except ImportError:
        raise RefusedError(f"{scheme}:// needs the package {_PACKAGES[scheme]}") from None


def _without_secrets(text: str) -> str:
    """A server's refusal may quote the key that it was sent."""
    for name, value in os.environ.items():
        if re.search("ACCESS_KEY|SECRET|TOKEN", name) and len(value) >= 8:
            text = text.replace(value, f"${name}")
    return text
