"""What a user's function reads besides its own file, and the key that follows from that.

A function may first open a file at any call, so its key cannot hold all that it reads. The store
keeps a journal for each function instead. A *version* there is what was read, each with its state,
and a value is returned only once its reads are noted. A run takes the version whose every read is
still in that state, or begins a new one.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path

from vlmcore.errors import ChangedError
from vlmcore.hashing import digest, digest_bytes
from vlmcore.store.journal import Entry, Journal
from vlmcore.store.root import Store

Read = tuple[str, str]  # `file` or `folder` and a path as it was given, or `library` and a module


class Reads:
    """The files and libraries that one version of a function has read."""

    def __init__(
        self, store: Store, path: str, name: str, code: bytes, cwd: str, version: str | None
    ) -> None:
        self.cwd, self.version = cwd, version
        self._store, self._path, self._code = store, path, digest_bytes(code)
        self._name = f"functions/{digest([self._code, name])[:20]}"
        self._journal = Journal(store.root / f"{self._name}.jsonl")
        self._places = [str(Path(path).parent), cwd]
        self._versions: dict[str | None, dict[Read, Entry]] = defaultdict(dict)
        self._keys: dict[str | None, str] = {}
        self._written: set[str] = set()  # by the function, so they are its output

    def note(self, reads: Iterable[Read], written: Iterable[str]) -> None:
        """Raises `ChangedError` if the version has read one of these in another state."""
        with self._in_turn():
            self._append(*({"written": path} for path in written if path not in self._written))
            states = {read: self._state(*read) for read in reads if self._counts(*read)}
            if self.version is None:
                same = (version for version in self._versions if not self._changed(version))
                self.version = next(same, f"{len(self._versions)}-{self._digest(states)}")
            known = self._versions[self.version]
            for read in known.keys() & states:
                if known[read]["state"] != states[read]:
                    raise self._error(read)
            own = {"version": self.version, "places": self._places}
            self._append(
                *(own | {"read": x, "state": states[x]} for x in sorted(states.keys() - known))
            )

    def has_changed(self) -> bool:
        with self._in_turn():
            return bool(self.version and self._changed(self.version))

    def require_unchanged(self) -> None:
        with self._in_turn():
            if self.version and (read := self._changed(self.version)):
                raise self._error(read)

    @property
    def key(self) -> str | None:
        if self.version not in self._keys:
            self._catch_up()
        return self._keys.get(self.version)

    def fix_key(self) -> str:
        """By what has been read so far, so that other stores come to the same key."""
        with self._in_turn():
            if self.version not in self._keys:
                known = self._versions[self.version].items()
                states = {read: entry["state"] for read, entry in known if self._counts(*read)}
                key = digest([self._code, self._digest(states)]) if states else self._code
                if key in self._keys.values():  # they differ in what is read later
                    key = digest([key, self.version])
                self._append({"version": self.version, "key": key})
        return self._keys[self.version]

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Every rank and run writes to the one journal."""
        with self._store.lease(self._name).acquire():
            self._catch_up()
            yield

    def _append(self, *entries: Entry) -> None:
        if entries:
            self._journal.append(*entries)
            self._catch_up()

    def _catch_up(self) -> None:
        for entry in self._journal.read_new():
            if "written" in entry:
                self._written.add(entry["written"])
                continue
            reads = self._versions[entry["version"]]
            if "key" in entry:
                self._keys[entry["version"]] = entry["key"]
            else:
                reads[entry["read"][0], entry["read"][1]] = entry

    def _changed(self, version: str | None) -> Read | None:
        for (kind, name), entry in self._versions[version].items():
            names = {name}
            if Path(name).is_absolute():  # it may have been made from a place that has moved since
                pairs = zip(entry["places"], self._places, strict=True)
                names |= {os.path.normpath(f"{x}/{os.path.relpath(name, old)}") for old, x in pairs}
            if all(self._counts(kind, name) for name in names):
                states = {self._state(kind, name) for name in names} - {None}
                if states != {entry["state"]} - {None}:
                    return kind, name
        return None

    def _counts(self, kind: str, name: str) -> bool:
        return kind != "file" or self._absolute(name) not in self._written

    def _absolute(self, name: str) -> str:
        return os.path.normpath(Path(self.cwd, name))

    def _state(self, kind: str, name: str) -> str | None:
        """None for what is not there."""
        with suppress(OSError, metadata.PackageNotFoundError):
            if kind == "library":
                return (
                    " ".join(sorted({*map(metadata.version, self._owners.get(name, ()))})) or None
                )
            path = Path(self._absolute(name))
            if kind == "folder":
                inside = (x for x in path.iterdir() if self._counts("file", str(x)))
                return digest(sorted({x.name for x in inside} - {"__pycache__"}))
            if path.is_file():
                return self._store.file_digest(path)
            return "there" if path.exists() else None
        return None

    @cached_property
    def _owners(self) -> Mapping[str, list[str]]:
        return metadata.packages_distributions()

    def _digest(self, states: Mapping[Read, str | None]) -> str:
        folder = f"{self._places[0]}/"
        named = (f"{kind} {name}/".replace(f" {folder}", " ", 1) for kind, name in states)
        return digest(sorted(map(str, zip(named, states.values(), strict=True))))

    def _error(self, read: Read) -> ChangedError:
        return ChangedError(
            f"{self._path} reads the {' '.join(read)}, which has changed since the run began. Undo "
            "that, or use `vlmflow run`, which reuses all that does not depend on it."
        )
