"""Writing records, in the format that a file's name asks for."""

import csv
import json
from base64 import b64encode
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlmcore.data.escaping import COLUMN, escaped
from vlmcore.data.fields import normal
from vlmcore.data.headers import holds_names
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


def _table(separator: str, path: Path, records: Records) -> None:
    columns = _columns(records)
    names, rows = list(map(str, columns)), list(zip(*columns.values(), strict=True))
    known, table = list(map(normal, names)), [names, *(list(map(_cell, row)) for row in rows)]
    is_plain = separator not in "".join(names) and all(map(_is_plain, names))
    is_plain = is_plain and all(all(map(_is_plain, r)) and not holds_names(r, known) for r in rows)
    if not is_plain:
        in_json = ([n for n, v in zip(names, row, strict=True) if _is_json(v)] for row in rows)
        last = [COLUMN, *(as_json(found) if found else "" for found in in_json)]
        table = [[*map(escaped, row), cell] for row, cell in zip(table, last, strict=True)]
    with _open(path) as file:
        # In quotes, a cell stays whole in a spreadsheet that splits at other separators too.
        quoting: Any = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(table)


def _cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    return as_json(value) if _is_json(value) else _as_text(value)


def _is_json(value: Any) -> bool:
    if isinstance(value, str):  # a reader would take these for a line's end and a file's start
        return "\r" in value or "\ufeff" in value
    return isinstance(value, dict | list | tuple | int | float) and value == value


def _is_plain(value: Any) -> bool:
    """Whether it is safe as it is, and any reader gives it back."""
    if isinstance(value, dict | list | tuple) or (isinstance(value, str) and _is_json(value)):
        return False
    return escaped(text := _cell(value)) == text and "\t" not in text


WRITERS: dict[str, Callable[[Path, Records], None]] = {
    ".jsonl": _lines,
    ".json": _array,
    ".csv": partial(_table, ","),
    ".tsv": partial(_table, "\t"),
    ".parquet": lambda path, records: pq.write_table(pa.table(_columns(records)), path),
}
