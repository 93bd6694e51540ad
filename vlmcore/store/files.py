"""Writes that appear whole or not at all, and manifests that prove it."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError, InputError
from vlmcore.hashing import digest, digest_file

FORMAT = 3
MANIFEST = "manifest.json"
TEMPORARY = ".tmp-"
AWAITING_UPLOAD = "awaiting-upload"  # marks an entry that its mirror may lack part of


def temporary_beside(path: Path) -> Path:
    return path.with_name(f"{TEMPORARY}{secrets.token_hex(6)}")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at, and move it to `destination` when done."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = temporary_beside(destination)
    try:
        yield draft
        publish(draft, destination)
    finally:
        delete(draft)


@contextmanager
def draft_file(beside: Path, name: str, content: bytes) -> Iterator[Path]:
    """A file to upload. If its process is killed, it is cleared with the store's other drafts."""
    draft = temporary_beside(beside)
    try:
        draft.mkdir()
        (draft / name).write_bytes(content)
        yield draft / name
    finally:
        delete(draft)


def publish(draft: Path, destination: Path) -> None:
    for path in draft.rglob("*.safetensors"):  # which that library hides from other users
        path.chmod(draft.stat().st_mode & 0o666)
    for path in (*draft.rglob("*"), draft):
        sync(path)
    try:
        draft.replace(destination)
    except OSError:
        # A folder is named by what produced it, so one that another run just wrote serves too.
        if not (destination / MANIFEST).exists():
            raise
    sync(destination.parent)


def remove(path: Path) -> None:
    """Delete a file or folder so that no reader finds half of it."""
    doomed = temporary_beside(path)
    try:
        path.rename(doomed)
    except FileNotFoundError:
        return
    delete(doomed)


def entries(folder: Path) -> list[Path]:
    """The finished things in a folder, which need not exist.

    `glob` would take a folder that may not be read for an empty one, and `gc` would act on that.
    """
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if name[0] != "."]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def refresh_listing(path: Path) -> None:
    """NFS remembers for up to a minute that a name was absent, unless its folder is opened."""
    for folder in (*reversed(path.parents), path):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


def size_of(path: Path) -> int:
    """A running job may remove files meanwhile."""
    size = path.stat().st_size if path.is_file() else 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(folder, name).stat().st_size
    return size


def write_manifest(path: Path, fields: Mapping[str, Any]) -> None:
    with staged(path) as draft:
        draft.write_text(manifest_text(fields))


def manifest_text(fields: Mapping[str, Any]) -> str:
    content = {"format": FORMAT, **fields}
    return json.dumps({**content, "checksum": digest(content)}, indent=1)


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        return parse_manifest(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path} is missing") from None


def parse_manifest(text: bytes, path: Path | str) -> dict[str, Any]:
    try:
        content = json.loads(text)
        checksum = content.pop("checksum")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"{path} is not a manifest") from None
    if checksum != digest(content):
        raise DamagedError(f"{path} does not match its checksum")
    if content["format"] > FORMAT:
        raise InputError(
            f"{path} is in store format {content['format']}, and this vlmflow reads up to "
            f"{FORMAT}. Upgrade vlmflow."
        )
    return content


def seal(folder: Path, **fields: Any) -> None:
    """Write a manifest that holds `fields` and the checksum of every file in the folder."""
    files = {
        str(path.relative_to(folder)): {"bytes": path.stat().st_size, "checksum": digest_file(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    write_manifest(folder / MANIFEST, {**fields, "files": files})


def check(
    folder: Path, read: str = "*", digest_of: Callable[[Path], str] = digest_file
) -> dict[str, Any]:
    """A sealed folder's manifest. Files that match `read` are hashed, and the rest measured.

    `DamagedError` is proof, and the only ground for deleting. Other faults raise their own error.
    """
    manifest = read_manifest(folder / MANIFEST)
    for name, expected in manifest["files"].items():
        path = folder / name
        try:
            check_file(path, expected, digest_of if path.match(read) else None)
        except DamagedError:
            # A checkpoint may have shed its optimizer state meanwhile.
            if path.exists() or name in read_manifest(folder / MANIFEST)["files"]:
                raise
    return manifest


def check_file(
    path: Path, expected: Mapping[str, Any], digest_of: Callable[[Path], str] | None = digest_file
) -> None:
    try:
        if path.stat().st_size != expected["bytes"] or (
            digest_of and digest_of(path) != expected["checksum"]
        ):
            raise DamagedError(f"{path} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path} is missing") from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
