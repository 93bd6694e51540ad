"""A table: one kernel's outputs by row key, in immutable shards.

Scalars, lists and the index are Arrow. Tensors are safetensors. Both are read memory-mapped.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vlmcore.errors import DamagedError, RowError
from vlmcore.hashing import digest, digest_bytes
from vlmcore.store.arrow import read_arrow, write_arrow
from vlmcore.store.files import check, entries, remove, seal, staged
from vlmcore.store.root import Entry

Value = dict[str, Any]
VALUES, TENSORS = "values.arrow", "tensors.safetensors"
_INDEX = [("key", pa.string()), ("tensors", pa.map_(pa.string(), pa.string()))]

log = logging.getLogger(__name__)


class Table:
    """`depth` is how many draws or samples a value must hold. A deeper shard serves too."""

    def __init__(self, entry: Entry, depth: int = 1) -> None:
        self.entry, self.depth = entry, depth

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
        """Notice the shards that other processes have written."""
        self.__dict__.pop("_index", None)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def __getitem__(self, key: str) -> Value:
        if key not in self._index:
            raise DamagedError(
                f"{self.entry.folder} has no value for row {key}. Run again to compute it."
            )
        shard, position = self._index[key]
        value = _values(shard).slice(position, 1).to_pylist()[0]
        del value["key"]
        for name, checksum in value.pop("tensors"):
            value[name] = _read_tensor(shard, f"{key}/{name}", checksum)
        return value

    @cached_property
    def _index(self) -> dict[str, tuple[Path, int]]:
        index: dict[str, tuple[Path, int]] = {}
        _values.cache_clear()
        for shard in entries(self.entry.folder / "shards"):
            if not shard.is_dir():
                continue
            try:
                # Tensors can be terabytes, so each is checked when it is read.
                depth = check(shard, read=VALUES)["depth"]
            except DamagedError as error:
                log.warning("%s. Its rows will be computed again.", error)
                remove(shard)
                continue
            if depth >= self.depth:
                for position, key in enumerate(_values(shard)["key"].to_pylist()):
                    index.setdefault(key, (shard, position))
        return index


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


@lru_cache(maxsize=8192)
def _values(shard: Path) -> pa.Table:
    return read_arrow(shard / VALUES)


def _read_tensor(shard: Path, name: str, checksum: str) -> torch.Tensor:
    try:
        with safe_open(shard / TENSORS, "pt") as file:
            tensor = file.get_tensor(name)
        if _checksum(tensor) == checksum:
            return tensor
    except (SafetensorError, FileNotFoundError):
        pass
    remove(shard)
    raise DamagedError(f"{shard} was damaged and is now removed. Run again to compute its rows.")


def _checksum(tensor: torch.Tensor) -> str:
    content = tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else b""
    return digest([str(tensor.dtype), list(tensor.shape), digest_bytes(content)])
