"""A folder whose whole content changes in one step, while others read it.

It is a link to one of the versions in a hidden folder beside it. The version before stays too, for
readers that have begun with it.
"""

from contextlib import suppress
from pathlib import Path

from vlmcore.errors import InputError
from vlmcore.store.files import TEMPORARY, entries, remove, staged, sync


class SwappedFolder:
    """Only one process at a time may change it."""

    def __init__(self, path: Path, owner: str) -> None:
        self.path, self._owner = path, owner
        self._versions = path.with_name(f".{path.name}.versions")

    def require_own(self) -> None:
        """It never replaces what it did not write."""
        path, mark = self.path, self._versions / ".owner"
        if mark.exists() and (owner := mark.read_text("utf-8")) != self._owner:
            raise InputError(f"{path} holds {owner}. Choose another folder.")
        is_free = not path.is_symlink() and not path.is_file() and not any(path.glob("*"))
        if not (is_free or self._shown):
            raise InputError(f"{path} exists and is not an empty folder. Choose another.")
        if path.is_mount():
            raise InputError(f"{path} is a mount, which cannot be swapped. Name a folder in it.")

    def claim(self) -> None:
        self.require_own()
        if not (self._versions / ".owner").exists():
            with staged(self._versions / ".owner") as draft:
                draft.write_text(self._owner, "utf-8")

    def version(self, name: str) -> Path:
        return self._versions / name

    def show(self, name: str) -> None:
        before = self._shown
        if before != name:
            (link := self._versions / f"{TEMPORARY}link").unlink(missing_ok=True)
            link.symlink_to(Path(self._versions.name, name))
            with suppress(FileNotFoundError, NotADirectoryError):
                self.path.rmdir()  # an empty one that its user made
            link.replace(self.path)
            sync(self.path.parent)
            for older in (x for x in entries(self._versions) if x.name not in (before, name)):
                remove(older)
        for leftover in list(self._versions.glob(f"{TEMPORARY}*")):
            remove(leftover)

    @property
    def _shown(self) -> str | None:
        target = self.path.readlink() if self.path.is_symlink() else Path()
        return target.name if target.parent.name == self._versions.name else None
