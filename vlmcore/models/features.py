"""What a frozen tower and projector make of each image, as a table that fills while they run.

An image's features are [1 + deepstack layers, tokens, width]. They only save time: one that is
missing or damaged is computed again, and one that does not fit the disk is not stored.
"""

import logging
import shutil
from collections.abc import Callable
from functools import cache, partial

import pyarrow as pa
from safetensors import SafetensorError
from torch import Tensor

from vlmcore.data.images import StoredImage, identities
from vlmcore.errors import DamagedError
from vlmcore.hashing import digest
from vlmcore.models.source import Source
from vlmcore.store.background import Background
from vlmcore.store.root import Store
from vlmcore.store.tables import Table

VERSION = 1
_SHARD_BYTES = 2**27

log = logging.getLogger(__name__)


def image_key(image: StoredImage) -> str:
    return digest(identities([image])[0])


class Features:
    """`disk_needed` gives the bytes that the rest of the run has still to write."""

    def __init__(
        self, store: Store, source: Source, dtype: str, disk_needed: Callable[[], int]
    ) -> None:
        description = {"name": "image_features", "version": VERSION, "model.dtype": dtype}
        description |= source.fingerprints
        description.pop("model.quantize", None)  # the tower never is
        self.table = Table(store.entry("tables", description))
        self._store, self._disk_needed = store, cache(disk_needed)

    def find(self, keys: list[str]) -> list[Tensor | None]:
        if not all(key in self.table for key in keys):
            self.table.refresh()
        return list(map(self._read, keys))

    def writer(self) -> "FeatureWriter":
        # Its own index, since it writes from another thread.
        return FeatureWriter(Table(self.table.entry), self._store, self._disk_needed())

    def _read(self, key: str) -> Tensor | None:
        if key not in self.table:
            return None
        try:
            # A view would take the shard's whole file along to another process.
            return self.table[key]["features"].clone()
        except DamagedError:
            log.warning("an image's stored features were damaged, and are computed again")
            self.table.refresh()
            return None


class FeatureWriter:
    """Takes the features that a model computes, and writes them a shard at a time."""

    def __init__(self, table: Table, store: Store, disk_needed: int) -> None:
        self._table, self._store, self._disk_needed = table, store, disk_needed
        self._unwritten: dict[str, Tensor] = {}
        self._last_shard: dict[str, Tensor] = {}
        self._size, self._is_full = 0, False
        self._writing = Background()

    def recent(self, key: str) -> Tensor | None:
        """For packs that were built before these features reached the table."""
        return self._unwritten.get(key, self._last_shard.get(key))

    def add(self, keys: list[str], tokens: list[int], joined: Tensor) -> None:
        """Several images' features at once, since a GPU is waited for at each copy."""
        if self._is_full:
            return
        for key, features in zip(keys, joined.cpu().split(tokens, 1), strict=True):
            if features.isfinite().all():
                self._unwritten[key] = features
                self._size += features.nbytes
        if self._size >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            self._last_shard, self._unwritten, self._size = self._unwritten, {}, 0
            self._writing.start(partial(self._write, self._last_shard))

    def finish(self) -> None:
        self.flush()
        self._writing.wait()

    def _write(self, shard: dict[str, Tensor]) -> None:
        """The table takes at most half of the disk that the run would leave free."""
        self._table.refresh()
        new = {key: features for key, features in shard.items() if key not in self._table}
        size = sum(features.nbytes for features in new.values())
        spare = shutil.disk_usage(self._store.root).free - self._disk_needed
        if self._table.size + size > spare - size:
            self._stop("the disk has no room for more")
        elif new:
            try:
                self._table.write({key: {"features": x} for key, x in new.items()}, pa.schema([]))
            except (OSError, SafetensorError) as error:  # a quota, which free space does not show
                self._stop(str(error))

    def _stop(self, why: str) -> None:
        self._is_full = True
        log.warning("image features are no longer stored: %s", why)
