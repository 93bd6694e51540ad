"""Writing records, in the format that a file's name asks for."""

import csv
import json
from base64 import b64encode
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlmcore.data.values import Struct, TypedNumber, spelled, to_text
from vlmcore.errors import InputError
from vlmcore.store.files import staged

Records = Iterable[dict[str, Any]]


def write_records(path: Path, records: Records) -> None:
    with staged(path) as draft:
        try:
            WRITERS[path.suffix.lower()](draft, records)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"{path}: these rows need a .jsonl file ({error})") from None


def _as_text(value: Any) -> str:
    return b64encode(value).decode() if isinstance(value, bytes) else spelled(value)


def as_json(value: Any, as_text: Callable[[Any], str] = _as_text) -> str:
    """With keys in their order and numbers as typed. `as_text` spells what JSON has no type for."""
    if isinstance(value, dict):
        pairs = (
            f"{as_json(spelled(key))}: {as_json(inner, as_text)}"
            for key, inner in value.items()
            if inner is not None or not isinstance(value, Struct)
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join([as_json(item, as_text) for item in value])}]"
    if isinstance(value, float | Decimal) and value != value:
        return "null"
    if isinstance(value, TypedNumber | Decimal):
        return spelled(value)
    return json.dumps(value, ensure_ascii=False, default=as_text)


def json_text(value: Any, what: str) -> str:
    """A list or object as a model reads it."""
    return to_text(as_json(value, lambda inner: to_text(inner, f"a value in {what}")), what)


def _open(path: Path) -> Any:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _lines(path: Path, records: Records) -> None:
    with _open(path) as file:
        file.writelines(f"{as_json(record)}\n" for record in records)


def _array(path: Path, records: Records) -> None:
    with _open(path) as file:
        file.write("[")
        file.writelines(f"{',' * bool(n)}\n{as_json(record)}" for n, record in enumerate(records))
        file.write("\n]\n")


def _columns(records: Records) -> dict[str, list[Any]]:
    rows = list(records)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _table(separator: str) -> Callable[[Path, Records], None]:
    def cell(value: Any) -> str | None:
        is_structured = isinstance(value, dict | list | float | bool)
        return None if value is None else as_json(value) if is_structured else _as_text(value)

    def write(path: Path, records: Records) -> None:
        columns = _columns(records)
        with _open(path) as file:
            rows = (map(cell, row) for row in zip(*columns.values(), strict=True))
            csv.writer(file, delimiter=separator).writerows([columns, *rows])

    return write


WRITERS: dict[str, Callable[[Path, Records], None]] = {
    ".jsonl": _lines,
    ".json": _array,
    ".csv": _table(","),
    ".tsv": _table("\t"),
    ".parquet": lambda path, records: pq.write_table(pa.table(_columns(records)), path),
}
