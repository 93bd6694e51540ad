"""An append-only file of JSON lines, which one process writes while others read.

Each line has its own checksum, and a line that fails it is never read. Format 1's have none.
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmcore.errors import DamagedError
from vlmcore.hashing import digest
from vlmcore.store.files import staged

Entry = dict[str, Any]
_MARK = "xxh3:"  # with the key's name, two signs of a checksum, so that no one fault hides it


class Journal:
    """The entries of one such file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode, self._offset = 0, 0

    def append(self, *new: Entry) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            # The newline ends whatever a killed writer left unfinished.
            file.write("\n" * self._is_torn() + _lines(new))

    def read(self) -> list[Entry]:
        return Journal(self.path).read_new()

    def read_new(self) -> list[Entry]:
        """The entries since the last call, or all of them if the file was rewritten since."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                self._inode, self._offset = inode, 0
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole) + len(newline)
            return [entry for line in whole.split(b"\n") if (entry := _parse(line)) is not None]
        return []

    def keep(self, wanted: Callable[[Entry], bool]) -> None:
        kept = filter(wanted, self.read())
        with staged(self.path) as draft:
            draft.write_text(_lines(kept))

    def check(self) -> None:
        """A line that its writer was killed in never reached its checksum, and is no damage."""
        for number, line in enumerate(self.path.read_bytes().split(b"\n")[:-1], 1):
            if _parse(line) is None and (b'"checksum"' in line or _MARK.encode() in line):
                raise DamagedError(f"{self.path} line {number} does not match its checksum")

    def _is_torn(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - 1))
            return file.read(1) not in (b"", b"\n")


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    if not isinstance(entry, dict):
        return None
    if "checksum" not in entry and f'"{_MARK}'.encode() not in line:
        return entry
    return entry if entry.pop("checksum", None) == _checksum(entry) else None


def _checksum(entry: Entry) -> str:
    return _MARK + digest(entry)[:16]


def _lines(entries: Iterable[Entry]) -> str:
    return "".join(f"{json.dumps(entry | {'checksum': _checksum(entry)})}\n" for entry in entries)
