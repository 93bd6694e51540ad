"""Prepared rows, as `prepare` stores them and every later step reads them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmcore.data.wording import WORDING_TYPE
from vlmcore.hashing import digest
from vlmcore.store.key_index import ABSENT, KeyIndex, hashes_in

Example = dict[str, Any]
"""One prepared row: the columns below, and those of the recipe's encoder."""

COMMON_COLUMNS = [
    ("key", pa.string()),  # hashes what a frozen model reads: the address of its values
    ("identity", pa.string()),  # hashes all that training reads, the label too
    ("tokens", pa.int32()),
    ("cut", pa.bool_()),
    ("file", pa.string()),
    ("row", pa.int64()),
    ("source", pa.int32()),  # its place in `data.train`
    ("lot", pa.float64()),  # `data.eval_share` holds out the rows with the lowest
    ("wording", WORDING_TYPE),
]


def origin(example: Example) -> str:
    return f"{example['file']} row {example['row']}"


@dataclass(frozen=True)
class Examples:
    """A selection from a memory-mapped table, which is never copied."""

    table: pa.Table
    positions: np.ndarray

    @classmethod
    def of(cls, table: pa.Table) -> "Examples":
        return cls(table, np.arange(len(table)))

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        starts = np.cumsum([0, *(len(part.table) for part in parts)])
        names = parts[0].table.column_names  # an earlier release may have ordered them otherwise
        return cls(
            pa.concat_tables([part.table.select(names) for part in parts]),
            np.concatenate([p.positions + start for p, start in zip(parts, starts, strict=False)]),
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Example:
        return self.table.slice(self.positions[index], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def column(self, name: str) -> np.ndarray:
        if pa.types.is_string((column := self.table[name]).type):  # each becomes a Python object
            return column.take(self.positions).to_numpy() if len(self) else np.empty(0, object)
        return column.to_numpy()[self.positions]

    def lengths(self) -> dict[str, int]:
        """The spread of the rows' tokens."""
        percentiles = {"min": 0, "median": 50, "p95": 95, "max": 100}
        tokens = self.column("tokens")
        return {name: round(np.percentile(tokens, share)) for name, share in percentiles.items()}

    def select(self, which: np.ndarray | slice) -> "Examples":
        return Examples(self.table, self.positions[which])

    def from_row(self, file: str, row: int) -> "Examples":
        """What became of one row of a data file."""
        is_it = pc.and_(pc.equal(self.table["file"], file), pc.equal(self.table["row"], row))
        return self.select(is_it.to_numpy(zero_copy_only=False)[self.positions])

    def where(self, keep: Iterable[Any]) -> "Examples":
        return self.select(np.fromiter(map(bool, keep), bool))

    def without(self, keys: Collection[str], column: str = "key") -> "Examples":
        return self.where(key not in keys for key in self.column(column)) if keys else self

    def with_columns(
        self, new_types: Mapping[str, pa.DataType] | None = None, /, **columns: Sequence[Any]
    ) -> "Examples":
        """Sets or adds columns, with a value for each row. The others are not copied."""
        source, own = np.zeros(len(self.table), dtype=np.int64), self.table.schema
        source[self.positions] = np.arange(len(self))
        types = dict(zip(own.names, own.types, strict=True)) | dict(new_types or {})
        arrays = {n: pa.array(x if len(self) else [None], types[n]) for n, x in columns.items()}
        return self._with({name: array.take(source) for name, array in arrays.items()})

    def aliased(self, **others: str) -> "Examples":
        """With each of these columns set to the one that it names."""
        return self._with({name: self.table[other] for name, other in others.items()})

    def _with(self, columns: Mapping[str, Any]) -> "Examples":
        own = dict(zip(self.table.column_names, self.table.columns, strict=True))
        return Examples(pa.table(own | dict(columns)), self.positions)

    def in_canonical_order(self) -> "Examples":
        """Ordered by content, so that the order of a file's rows changes nothing."""
        return self.select(self.canonical_order())

    def canonical_order(self) -> np.ndarray:
        """The indexes that sort the rows by content. Equal rows keep their order."""
        return pc.sort_indices(self.table["identity"].take(self.positions)).to_numpy().astype(int)

    def digest(self) -> str:
        return digest(self.column("identity").tolist())

    @cached_property
    def keys(self) -> KeyIndex:
        return KeyIndex().add(hashes_in(self.table["key"])[self.positions])

    def with_keys(self, keys: Sequence[str]) -> "Examples":
        """The first row that has each key. A key that no row has is passed over."""
        rows = self.keys.first_rows(keys)
        return self.select(rows[rows != ABSENT])
