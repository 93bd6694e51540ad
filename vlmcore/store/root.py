"""The store's folder: where each kind of entry lives, and who is using it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from vlmcore.errors import DamagedError
from vlmcore.hashing import digest, digest_file
from vlmcore.store.files import MANIFEST, entries, read_manifest, write_manifest
from vlmcore.store.leases import Lease

Kind = Literal["data", "tables", "models", "downloads"]
KINDS: tuple[Kind, ...] = ("data", "tables", "models", "downloads")
_WORTH_REMEMBERING = 2**20


class Entry:
    """A folder in the store, named by the hash of a description of what produces it."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        self.folder, self.description = folder, dict(description)

    @property
    def key(self) -> str:
        return self.folder.name

    def create(self) -> None:
        write_manifest(self.folder / MANIFEST, {"description": self.description})

    def mend(self) -> None:
        """Its manifest holds only the description, so a damaged one costs nothing."""
        try:
            read_manifest(self.folder / MANIFEST)
        except DamagedError:
            self.create()


class Store:
    """Every entry that it hands out is leased against `gc` until `close`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._in_use: dict[str, Lease] = {}
        # What was looked up through it, for a run's receipt.
        self.models_read: dict[str, tuple[str, str | None, Any]] = {}  # name, revision, source
        self.names_read: dict[str, tuple[str, str | None]] = {}  # the run, and its model
        self.functions_read: list[tuple[str, str, str, str, str]] = []
        self.rows_read: list[tuple[list[str], list[str], str, list[str]]] = []

    def entry(self, kind: Kind, description: Mapping[str, Any]) -> Entry:
        folder = self.root / kind / digest(description)[:20]
        self.use(folder)
        return Entry(folder, description)

    def use(self, path: Path) -> None:
        """Lease the entry that holds `path`, if the store holds it."""
        if path.is_relative_to(self.root):
            name = "/".join(path.relative_to(self.root).parts[:2])
            if name not in self._in_use:
                self._in_use[name] = self.lease(name, shared=True).acquire()

    @property
    def in_use(self) -> list[str]:
        return sorted(self._in_use)

    def lease(self, name: str, shared: bool = False) -> Lease:
        return Lease(self.root / "leases" / name.replace("/", "."), shared)

    def descriptions(self, kind: Kind) -> dict[Path, dict[str, Any]]:
        found = {}
        for folder in entries(self.root / kind):
            with suppress(DamagedError):
                found[folder] = read_manifest(folder / MANIFEST)["description"]
        return found

    def file_digest(self, path: Path) -> str:
        """A file's hash, remembered until its size or times change."""
        state = stamp(path)
        if state is None or state[0] < _WORTH_REMEMBERING:
            return digest_file(path)
        note = self.root / "hashes" / f"{digest(str(path.resolve()))}.json"
        with suppress(DamagedError):
            if (remembered := read_manifest(note))["stamp"] == state:
                return remembered["digest"]
        found = digest_file(path)
        with suppress(FileNotFoundError):  # a run that ended has cleared the draft away
            write_manifest(note, {"path": str(path.resolve()), "stamp": state, "digest": found})
        return found

    def close(self) -> None:
        while self._in_use:
            self._in_use.popitem()[1].release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stamp(path: Path) -> list[int] | None:
    """What changes when a file is written. The change time catches `cp -p` too."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
