"""A table: one kernel's outputs by row key, in immutable shards.

Scalars, lists and the index are Arrow. Tensors are safetensors. Both are read memory-mapped.
"""

import errno
import logging
import math
import os
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vlmcore.errors import DamagedError, RowError
from vlmcore.hashing import digest, digest_bytes
from vlmcore.store.arrow import read_arrow, write_arrow
from vlmcore.store.files import check, remove, seal, staged
from vlmcore.store.key_index import KeyIndex, hashes_in
from vlmcore.store.root import Entry

Value = dict[str, Any]
VALUES, TENSORS = "values.arrow", "tensors.safetensors"
_INDEX = [("key", pa.string()), ("tensors", pa.map_(pa.string(), pa.string()))]

log = logging.getLogger(__name__)


class _Index:
    """Rows are numbered through the shards."""

    def __init__(self) -> None:
        self.keys = KeyIndex()
        self.shards: list[Path] = []
        self.starts = [0]
        self.seen: set[str] = set()  # with the shards that are too shallow
        self.size = 0

    def add(self, rows_by_shard: dict[Path, int]) -> None:
        hashes, filled = np.empty((sum(rows_by_shard.values()), 2), np.uint64), 0
        for shard, rows in rows_by_shard.items():
            hashes[filled : filled + rows] = hashes_in(_read_values(shard)["key"])
            filled += rows
        self.keys.add(hashes)
        for shard, rows in rows_by_shard.items():
            self.shards.append(shard)
            self.starts.append(self.starts[-1] + rows)

    def place(self, key: str) -> tuple[Path, int] | None:
        """Of two shards with one row, every process takes the same, whichever it met first."""
        rows = ((bisect_right(self.starts, n) - 1, n) for n in self.keys.rows_with(key))
        return min(((self.shards[at], n - self.starts[at]) for at, n in rows), default=None)


class Table:
    """`depth` is how many draws or samples a value must hold. A deeper shard serves too."""

    def __init__(self, entry: Entry, depth: int = 1) -> None:
        self.entry, self.depth = entry, depth
        self._known, self._is_current = _Index(), False

    def shard_folder(self, keys: Iterable[str]) -> Path:
        return self.entry.folder / "shards" / digest([self.depth, *keys])[:20]

    def write(self, values: Mapping[str, Value], schema: pa.Schema) -> None:
        """Add one shard. `schema` describes the fields that are not tensors."""
        rows, tensors = [], {}
        for key, value in values.items():
            require_finite(value)
            own = {
                name: field.detach().cpu().contiguous().clone()
                for name, field in value.items()
                if isinstance(field, torch.Tensor)
            }
            tensors.update({f"{key}/{name}": tensor for name, tensor in own.items()})
            checksums = {name: _checksum(tensor) for name, tensor in own.items()}
            rows.append({"key": key, "tensors": checksums} | {n: value[n] for n in schema.names})
        self.entry.create()
        with staged(self.shard_folder(values)) as draft:
            draft.mkdir()
            write_arrow(draft / VALUES, pa.Table.from_pylist(rows, pa.schema([*_INDEX, *schema])))
            if tensors:
                save_file(tensors, draft / TENSORS)
            seal(draft, rows=len(rows), depth=self.depth)
        self.refresh()

    def refresh(self) -> None:
        """Take in the shards that other processes have written."""
        self._is_current = False

    @property
    def size(self) -> int:
        """In bytes."""
        return self._index.size

    @property
    def keys(self) -> KeyIndex:
        return self._index.keys

    def __contains__(self, key: str) -> bool:
        return bool(self.keys.rows_with(key))

    def __getitem__(self, key: str) -> Value:
        if not (place := self._index.place(key)):
            raise DamagedError(  # the process that removed it may not be the first to report
                f"{self.entry.folder} has no value for row {key}. Its shard was never written, or "
                "was damaged and removed. Run again to compute it."
            )
        shard, position = place
        value = _values(shard).slice(position, 1).to_pylist()[0]
        found = value.pop("key")
        assert found == key, "the index and the shard disagree"
        for name, checksum in value.pop("tensors"):
            value[name] = _read_tensor(shard, f"{key}/{name}", checksum)
        return value

    @property
    def _index(self) -> _Index:
        """Only new shards are read, unless one has gone."""
        if not self._is_current:
            folder = self.entry.folder / "shards"
            names = _shard_names(folder)
            if not self._known.seen <= names:
                self._known = _Index()
            if names and not self._known.seen:  # a repaired shard has its old name
                _values.cache_clear()
            self._take_in([folder / name for name in sorted(names - self._known.seen)])
            self._is_current = True
        return self._known

    def _take_in(self, shards: list[Path]) -> None:
        whole, deep, size = [], {}, 0
        for shard in shards:
            try:
                # Tensors can be terabytes, so each is checked when it is read.
                manifest = check(shard, read=VALUES)
            except DamagedError as error:
                log.warning("%s. Its rows will be computed again.", error)
                remove(shard)
                continue
            whole.append(shard.name)
            size += sum(facts["bytes"] for facts in manifest["files"].values())
            if manifest["depth"] >= self.depth:
                deep[shard] = manifest["rows"]
        if deep:
            self._known.add(deep)
        self._known.seen.update(whole)
        self._known.size += size


def require_finite(value: Value) -> None:
    for name, field in value.items():
        if not _is_finite(field):
            raise RowError(f"its {name} is not finite")


def _is_finite(field: Any) -> bool:
    if isinstance(field, torch.Tensor):
        return bool(field.isfinite().all())
    if isinstance(field, list | tuple):
        return all(map(_is_finite, field))
    return not isinstance(field, float) or math.isfinite(field)


def _read_values(shard: Path) -> pa.Table:
    try:
        return read_arrow(shard / VALUES)
    except FileNotFoundError:
        raise DamagedError(f"{shard} has been removed. Run again to compute its rows.") from None


_values = lru_cache(maxsize=8192)(_read_values)


def _shard_names(folder: Path) -> set[str]:
    try:
        with os.scandir(folder) as found:
            return {item.name for item in found if item.is_dir() and not item.name.startswith(".")}
    except FileNotFoundError:
        return set()


def _read_tensor(shard: Path, name: str, checksum: str) -> torch.Tensor:
    # safetensors reports every failure to open as a missing file, so `check` finds the cause.
    with suppress(SafetensorError, OSError), safe_open(shard / TENSORS, "pt") as file:
        if _checksum(tensor := file.get_tensor(name)) == checksum:
            return tensor
    try:
        check(shard)
    except DamagedError:
        remove(shard)
        raise DamagedError(
            f"{shard} was damaged and is now removed. Run again to compute its rows."
        ) from None
    raise OSError(errno.EIO, os.strerror(errno.EIO), str(shard / TENSORS))


def _checksum(tensor: torch.Tensor) -> str:
    content = tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else b""
    return digest([str(tensor.dtype), list(tensor.shape), digest_bytes(content)])
