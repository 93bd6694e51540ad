"""An append-only file of JSON lines, which one process writes while others read."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmcore.store.files import staged

Entry = dict[str, Any]


class Journal:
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
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            if (inode := self.path.stat().st_ino) != self._inode:
                self._inode, self._offset = inode, 0
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        found = []
        for line in whole.splitlines():
            with suppress(ValueError):  # the line that a writer was killed in
                found.append(json.loads(line))
        return found

    def keep(self, wanted: Callable[[Entry], bool]) -> None:
        kept = filter(wanted, self.read())
        with staged(self.path) as draft:
            draft.write_text(_lines(kept))

    def _is_torn(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - 1))
            return file.read(1) not in (b"", b"\n")


def _lines(entries: Iterable[Entry]) -> str:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)
