"""Clearing away the drafts that killed processes left in the store."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vlmcore.store.files import TEMPORARY, delete, entries
from vlmcore.store.root import KINDS, Store


def remove_leftovers(store: Store, names: Iterable[str]) -> None:
    """Of the entries in `names`, and of every run. A folder that is in use keeps its drafts."""
    with suppress(OSError):  # drafts cost only space, so they are no reason to fail
        for name in names:
            _clear(store, name, list((store.root / name).rglob(f"{TEMPORARY}*")))
        for folder in entries(store.root / "runs"):
            # A run that was killed while it wrote its first record has nothing else.
            drafts = [*folder.rglob(f"{TEMPORARY}*")] if entries(folder) else [folder]
            _clear(store, f"runs/{folder.name}", drafts)
        # These are being deleted anyway, or are notes that nothing depends on.
        for kind in (*KINDS, "runs", "hashes"):
            for path in list((store.root / kind).glob(f"{TEMPORARY}*")):
                delete(path)


def _clear(store: Store, name: str, drafts: list[Path]) -> None:
    if not drafts:
        return
    with store.lease(name) as lease:
        if lease.try_acquire():
            for draft in drafts:
                # A whole run may have begun and ended since its folder was seen empty.
                if draft.name.startswith(TEMPORARY) or not entries(draft):
                    delete(draft)
