"""Readers for each kind of file. They yield records as written, and guess no schema."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlmcore.data.sources import DataFile
from vlmcore.errors import InputError, RowError

MAX_ROW_CHARACTERS = 2**26
MAX_DOCUMENT_CHARACTERS = 2**31
_HEADER_WITHIN_LINES = 30
_COLUMNS = (
    "It needs a question and an answer column. Name the columns in data.columns, as in "
    "{question: query, answer: reply}."
)
_SPACE = re.compile(r"\s*")

IsHeader = Callable[[Sequence[str]], bool]


def read_records(file: DataFile, is_header: IsHeader, columns: str = _COLUMNS) -> Iterator[Any]:
    """Each record in turn. One that cannot be parsed comes as a `RowError`, in its place.

    `is_header` says whether names make up a row, which finds a table's header and separator.
    `columns` describes them, for a table that has no such header.
    """
    try:
        with (gzip.open if file.path.suffix.lower() == ".gz" else open)(file.path, "rb") as raw:
            if file.suffix in (".parquet", ".arrow"):
                for batch in _batches(raw, file.suffix):
                    yield from batch.to_pylist()
            elif file.suffix in (".csv", ".tsv"):
                yield from _table(_text(raw), is_header, columns)
            else:
                yield from _json(_text(raw), file.suffix, is_header)
    except (OSError, EOFError, zlib.error, pa.ArrowException, ValueError, RecursionError) as error:
        raise InputError(f"{file.path}: {getattr(error, 'strerror', None) or error}") from error


def _text(raw: Any) -> IO[str]:
    # Bytes that are not text survive as surrogates, so that the row they are in can be named.
    encoding = json.detect_encoding(raw.peek(4)[:4])
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise ValueError(
                f"line {number} is past the limit of {MAX_ROW_CHARACTERS:,} characters"
            )
        yield line


def _batches(raw: Any, suffix: str) -> Iterator[pa.RecordBatch]:
    if suffix == ".parquet":
        yield from pq.ParquetFile(raw).iter_batches(batch_size=256)
    elif raw.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(raw)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(raw)


def _json(text: IO[str], suffix: str, is_header: IsHeader) -> Iterator[Any]:
    start = text.read(256).lstrip()
    text.seek(0)
    if suffix == ".json" or start.startswith(("[", "{\n")):
        yield from _documents(text.read(MAX_DOCUMENT_CHARACTERS), is_header)
        return
    for line in _lines(text):
        if line.strip():
            try:
                yield json.loads(line.strip().removeprefix("\ufeff").removesuffix(","))
            except json.JSONDecodeError as error:
                yield RowError(f"not valid JSON: {error.msg} at column {error.colno}")
            except (RecursionError, ValueError):
                yield RowError("its JSON is nested too deeply, or has a number that is too long")


def _documents(content: str, is_header: IsHeader) -> Iterator[Any]:
    """An array of rows, an object around one such array, or rows one after another."""
    if len(content) == MAX_DOCUMENT_CHARACTERS:
        raise ValueError("a JSON document may be at most 2 GiB. Save it as JSON Lines.")
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(content, position)) and space.end() < len(content):
        try:
            value, position = decoder.raw_decode(content, space.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from None
        if isinstance(value, dict) and not is_header(list(value)):
            arrays = [v for v in value.values() if isinstance(v, list) and v and type(v[0]) is dict]
            if len(arrays) == 1 and is_header(list(arrays[0][0])):
                value = arrays[0]
        yield from value if isinstance(value, list) else [value]


def _table(text: IO[str], is_header: IsHeader, columns: str) -> Iterator[Any]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(text)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    above, separator, header = _find_header(head, is_header, columns)
    # "a, b" is typed by hand. Where the header has no such spaces, a cell's own are kept.
    spaced = f"{separator} " in head[above]
    body = chain(head[above + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if not "".join(cells).strip() or cells == header:
                continue
            if "".join(cells[len(header) :]).strip():
                yield RowError(
                    f"it has {len(cells)} cells and the header {len(header)}. "
                    f"Put quotes around text that holds {separator!r}."
                )
            else:
                yield dict(zip(header, chain(cells, [""] * len(header)), strict=False))
    except csv.Error as error:
        line = above + 1 + reader.line_num
        raise ValueError(f"line {line} has a stray or unclosed quote ({error})") from None


def _find_header(head: list[str], is_header: IsHeader, columns: str) -> tuple[int, str, list[str]]:
    for above, line in enumerate(head):
        for separator in ",\t;|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if is_header(header):
                while not header[-1].strip():
                    header.pop()
                names = [name.strip().lower() for name in header if name.strip()]
                if repeated := [name for name in names if names.count(name) > 1]:
                    raise ValueError(f"two columns are named {repeated[0]!r}")
                return above, separator, header
    first = next(line.strip() for line in head if line.strip())
    raise ValueError(f"found no header. The first line is {first[:200]!r}. {columns}")
