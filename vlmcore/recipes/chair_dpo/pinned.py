"""What a setting that points to the network stood for when a run began."""

from collections.abc import Callable
from typing import Any

from vlmcore.hashing import digest
from vlmcore.store.files import staged
from vlmcore.store.root import Store


def pinned(store: Store, setting: Any, resolve: Callable[[], bytes], afresh: bool) -> bytes:
    """A new run resolves `afresh`. Its workers, ranks and retries then need no network."""
    note = store.root / "pinned" / digest(setting)
    if afresh or not note.exists():
        with staged(note) as draft:
            draft.write_bytes(resolve())
    return note.read_bytes()
